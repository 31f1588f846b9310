//! Reads and writes allocation traces and PyTorch memory snapshots.
//!
//! Files are taken as untrusted: nothing in one is executed, and time and memory grow linearly
//! with its size, up to [`MAX_FILE_BYTES`]. Files that any release wrote open in every later one.
//!
//! ```
//! use pagequilt_files::{Input, read};
//!
//! let text = "op,id,bytes,stream\nalloc,7,4096,0\nfree,7,,\n";
//! let Input::Trace(trace) = read(text.as_bytes())? else { unreachable!() };
//! assert_eq!(trace.peak_bytes(), 4096);
//! # Ok::<(), pagequilt_files::Error>(())
//! ```
#![forbid(unsafe_code)]

mod error;
mod foreign;
mod input;
mod limits;
mod output;
pub mod snapshot;
pub mod trace;

pub use error::Error;
pub use foreign::ForeignKind;
pub use input::{Input, open, read};
pub use limits::MAX_FILE_BYTES;
pub use output::replace;
pub use snapshot::Snapshot;
pub use trace::Trace;
