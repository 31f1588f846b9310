//! What the CUDA and HIP HALs share.
//!
//! A vendor implements [`Driver`]: one unchecked function a driver call. [`Checked`] wraps it and
//! implements every device trait. It keeps a ledger of the ranges and handles that it gave out and
//! refuses all others, pools events, counts the bytes held, and frees what is left when dropped.
//! `Driver` has no optional method, so neither vendor can fall behind the other.

mod checked;
mod driver;
mod error;
mod ledger;
mod table;

pub use checked::Checked;
pub use driver::{CallMode, Direction, Driver, KERNEL_NAMES, Properties, Raw};
pub use error::{OpenError, check_ordinal, is_ready, loader_message, status};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing panics under these locks, so poison carries no news.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the guide's example as a test.
#[cfg(doctest)]
#[doc = include_str!("../../docs/writing-a-hal.md")]
struct WritingAHal;
