//! Asking what would fit, and holding the allocator to its answer.

use crate::model::Model;
use crate::shadow::Kind;
use crate::{Size, Tables};
use pagequilt::hal::Device;
use pagequilt::{Error, Wait};

impl Model {
    /// Whether the last call had no excuse for finding less than was promised before it.
    pub(crate) fn is_bound_by_headroom(&self) -> bool {
        let is_capture_hidden = self.shadow.capture.is_some_and(|capture| capture.id.is_none());
        // The mock's can be too badly aligned to use, and must then go back before another comes.
        let may_waste_a_segment = (self.shadow.pools.iter())
            .any(|pool| pool.kind == Kind::Segments && (pool.graph || !self.could_wait()));
        // The model's custom backing then refuses everything, which the allocator cannot foresee.
        let backing_is_empty = self.device.plain_memory().is_none() && self.uses(Kind::Segments);
        self.had_to_be_thrifty()
            && !backing_is_empty
            && !is_capture_hidden
            && !self.deceived
            && !self.contested
            && !self.setup.lacks_addresses()
            && self.setup.tables == Tables::Roomy
            && !may_waste_a_segment
            // The driver's pool grows in steps of its own.
            && !self.uses(Kind::Ordered)
    }

    pub(crate) fn take_what_fits(&mut self, stream: u8, size: Option<Size>) {
        let Some(stream) = self.shadow.stream(stream) else { return };
        let (id, pool) = (self.shadow.streams[stream].id, self.shadow.routed_pool(stream));
        let bytes = size.map_or_else(
            || largest(self.setup.total_bytes, |it| self.allocator.would_fit(it, id) == Ok(true)),
            |size| self.shadow.bytes(size),
        );
        let answer = self.call(|allocator| allocator.would_fit(bytes, id));
        if self.shadow.pools[pool].paused {
            return self.expect_error(answer, Error::PoolPaused);
        }
        let Some(fits) = self.accept(answer) else { return };
        let (hook_calls, refusals) =
            (self.around.hook_calls.get(), self.allocator.stats().num_ooms);
        self.request(stream, bytes, None, Wait::Anything);
        let fell_short =
            self.allocator.stats().num_ooms > refusals || self.around.hook_calls.get() > hook_calls;
        assert!(!(fits && fell_short && self.is_bound_by_headroom()), "{bytes} bytes were to fit");
    }
}

/// The largest number up to `most` that passes the test, by bisection.
fn largest(most: u64, passes: impl Fn(u64) -> bool) -> u64 {
    let bits = (0..=most.ilog2()).rev().map(|bit| 1 << bit);
    bits.fold(0, |found, bit| if passes(found + bit) { found + bit } else { found })
}
