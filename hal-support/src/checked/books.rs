//! The physical bytes taken from the driver.
//!
//! The total falls only when memory is given back, so its peak is found by looking just before
//! that, and when it is asked for. Taking memory then costs no query of the stream-ordered pool.

use super::Checked;
use crate::Driver;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub(super) struct Books {
    /// Created pages and plain allocations.
    direct: AtomicU64,
    /// The pool's last answer, which stands in once the device is lost.
    pooled: AtomicU64,
    peak: AtomicU64,
}

impl<D: Driver> Checked<D> {
    /// The device memory held now: created pages, plain allocations, and all that the
    /// stream-ordered pool has reserved. Imported pages are their exporter's.
    pub fn held_bytes(&self) -> u64 {
        if let Some(&pool) = self.pool.get() {
            // SAFETY: the pool lives as long as `self`.
            if let Ok(bytes) = self.relaxed(|driver| unsafe { driver.pool_bytes(pool, false) }) {
                self.books.pooled.store(bytes, Relaxed);
            }
        }
        self.books.direct.load(Relaxed) + self.books.pooled.load(Relaxed)
    }

    /// The most that [`held_bytes`](Self::held_bytes) has been.
    pub fn peak_held_bytes(&self) -> u64 {
        let held = self.held_bytes();
        self.books.peak.fetch_max(held, Relaxed).max(held)
    }

    pub(super) fn note_taken(&self, bytes: u64) {
        self.books.direct.fetch_add(bytes, Relaxed);
    }

    pub(super) fn note_returned(&self, bytes: u64) {
        self.peak_held_bytes();
        self.books.direct.fetch_sub(bytes, Relaxed);
    }
}
