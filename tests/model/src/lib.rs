//! One interpreter of operations and one shadow model, for property tests and fuzz targets.
//!
//! A [`Program`] is a [`Setup`] and a list of [`Op`]s. [`Program::run`] plays it on the real
//! allocator over the mock device, as a correct user would: it fills each block on its stream, and
//! checks it on every stream that uses it. It panics at the first of these:
//!
//! - an answer or an error that the shadow does not expect;
//! - blocks that overlap, or anything in the mock's verdict, such as a race or a leak;
//! - a broken invariant, or statistics that differ from the shadow or from the mock's books;
//! - memory that is held past the limit or piles up, or a refusal of a request that could have fitted;
//! - a driver call, a wait or a hook where none is allowed, or a call that does not end.

mod advice;
mod audit;
mod collection;
mod draw;
mod foolish;
mod held;
mod host;
pub mod inputs;
mod journal;
mod locks;
mod model;
mod op;
mod ops;
pub mod parsers;
mod program;
mod refusal;
mod setup;
mod shadow;
mod undeclared;

pub use journal::Entry;
pub use op::*;
pub use program::{Faults, Program};
pub use setup::{Setup, Tables};

use std::sync::atomic::{AtomicU64, Ordering};

/// Under a fuzzer's instrumentation, walking the books costs as much as many operations.
const AUDIT_EVERY: usize = 32;

/// Runs the program that the bytes stand for. A fuzzer counts only inputs, so this prints a line
/// for each hundred thousand operations. One that makes no call on the allocator, such as a free
/// when nothing is live, does not count, and one that makes many counts once.
pub fn fuzz(bytes: &[u8], faults: Faults) {
    static OPERATIONS: AtomicU64 = AtomicU64::new(0);
    let count = Program::from_bytes(bytes, faults).run_auditing(AUDIT_EVERY).unwrap_or(0) as u64;
    let total = OPERATIONS.fetch_add(count, Ordering::Relaxed) + count;
    if total % 100_000 < count {
        eprintln!("operations: {total}");
    }
}

/// Checks one input, and panics if something is wrong.
pub type Target = fn(&[u8]);

/// Each fuzz target, by the name of its program and of its corpus.
pub const TARGETS: &[(&str, Target)] = &[
    ("ops", |bytes| fuzz(bytes, Faults::Off)),
    ("faults", |bytes| fuzz(bytes, Faults::On)),
    ("config", parsers::config),
    ("size", parsers::size),
    ("trace", parsers::trace),
    ("snapshot", parsers::snapshot),
    ("message", parsers::message),
];
