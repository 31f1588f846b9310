//! Memory shared between processes, and symmetric memory.
//!
//! An [`Exporter`] lends blocks under a [`Ticket`], which is text that can travel by any means. An
//! [`Importer`] redeems it. A freed block stays pending until its importers release it or die.
//!
//! ```
//! use pagequilt_runtime::share::{Exporter, Importer};
//! use pagequilt_runtime::{Allocator, MIB, PoolOptions, Request};
//! # use pagequilt_runtime::mock::{MockDevice, Profile};
//! # let mut devices = MockDevice::builder(Profile::Cuda).build_ranks(2).into_iter();
//! # let mut open = || Allocator::builder().build(devices.next().unwrap()).map(std::sync::Arc::new);
//! # let (here, there) = (open()?, open()?);
//!
//! let (stream, pool) = (here.create_stream()?, here.create_pool(PoolOptions::default().shareable())?);
//! let block = here.allocate_with(Request::new(MIB, stream).in_pool(pool))?;
//! let exporter = Exporter::new(&here)?;
//! let ticket = exporter.export(&block)?.into_ticket().to_string();
//! here.free(block)?;
//!
//! // In another process:
//! let import = Importer::new(&there).import(&ticket.parse()?)?;
//! assert_eq!(import.blocks()[0].span.size(), MIB);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The ranks of a [`Group`] allocate [`SymmetricMemory`] together, and each maps every other's.
//!
//! Both run over Unix sockets, or over any other [`Transport`].

mod connection;
mod descriptors;
mod error;
mod exporter;
mod group;
mod importer;
mod mesh;
mod message;
mod rendezvous;
mod serve;
mod socket;
mod symmetric;
mod ticket;
mod transport;

pub use error::ShareError;
pub use exporter::{Export, Exporter};
pub use group::Group;
pub use importer::{Import, ImportedBlock, Importer};
pub use message::MessageError;
pub use symmetric::SymmetricMemory;
pub use ticket::Ticket;
pub use transport::{Packet, Transport};

pub use pagequilt::share::{Exported, ImportId, ImportStatus, Layout, LeaseId};

/// The protocol and its sockets, for this project's tests and benchmarks. Not part of the API.
#[doc(hidden)]
pub mod wire {
    pub use super::message::Message;
    pub use super::socket::{Listener, Socket};
}

use descriptors::{map_page, open_page};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use wire::{Listener, Message, Socket};

static_assertions::assert_impl_all!(Exporter: Send, Sync);
static_assertions::assert_impl_all!(Export: Send, Sync);
static_assertions::assert_impl_all!(Importer: Send, Sync);
static_assertions::assert_impl_all!(Import: Send, Sync);
static_assertions::assert_impl_all!(Group: Send);
static_assertions::assert_impl_all!(SymmetricMemory: Send, Sync);
static_assertions::assert_impl_all!(ShareError: Send, Sync);

type Result<T> = std::result::Result<T, ShareError>;

/// Names this process to importers. Process ids alone repeat, in time and across containers.
fn process_number() -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(std::process::id())
}
