//! Giving everything back when the allocator is dropped.

use super::Work;
use crate::books::{Kind, StreamIx, ZoneIx};
use crate::hal::Device;
use crate::platform::Platform;
use crate::{Address, Result};

impl<P: Platform> Work<'_, P> {
    /// Gives back all but custom segments, whatever their state. No work is left on the device.
    #[inline(never)]
    pub(crate) fn tear_down(&mut self) {
        let mut all_unmapped = true;
        for mapping in self.shop.mappings.table.indices() {
            let slot = self.shop.mappings.table[mapping];
            if slot.mapped && twice(|| self.unmap(mapping)).is_err() {
                all_unmapped = false;
            } else if slot.bytes > 0 {
                let _ = twice(|| self.let_go(mapping));
            }
        }
        if all_unmapped {
            self.close_all_mirrors();
        }
        let device = self.device;
        for block in self.heap(|heap| heap.blocks.indices()) {
            if let (Some((at, bytes)), Some(pool)) =
                (self.heap(|heap| heap.ordered_allocation(block)), device.ordered_memory())
            {
                let _ = twice(|| Ok(pool.free_on(self.service_stream()?, at, bytes)?));
            }
        }
        if let (Some(stream), Some(_)) = (self.shop.service_stream, device.ordered_memory()) {
            let _ = twice(|| Ok(self.streams().synchronize_stream(stream)?));
        }
        let _ = twice(|| self.trim_ordered_pool(u64::MAX).map(drop));
        for region in self.heap(|heap| heap.regions.indices()) {
            let (slot, kind) =
                self.heap(|heap| (heap.regions[region], heap.kind_of(heap.regions[region].zone)));
            let at = Address(slot.base);
            let _ = match (slot.zone != ZoneIx::NIL, kind, device.plain_memory()) {
                (true, Kind::Plain, Some(plain)) => twice(|| Ok(plain.free(at, slot.bytes)?)),
                // Freeing addresses that may have a mapping can crash a driver.
                (true, kind, _) if kind.maps() && all_unmapped && slot.unreserved == 0 => {
                    twice(|| Ok(self.vm()?.unreserve(at, slot.bytes)?))
                }
                _ => Ok(()),
            };
        }
        for pool in self.heap(|heap| heap.pools.indices()) {
            let _ = twice(|| self.free_host_buffer(pool));
        }
    }

    pub(crate) fn release_streams(&mut self) {
        let streams = self.streams();
        if let Some(fences) = self.device.device_fences() {
            (0..self.heap(|heap| heap.open_captures())).for_each(|_| fences.resume_device_fences());
        }
        for stream in self.heap(|heap| heap.streams.indices()).chain([StreamIx::NIL]) {
            let slot = self.heap(|heap| heap.streams[stream]);
            slot.fences().iter().for_each(|fence| streams.release_fence(fence.handle()));
            if slot.stamp != 0 {
                let _ = streams.release_stream(slot.handle());
            }
        }
        let _ = self.shop.service_stream.take().map(|stream| streams.release_stream(stream));
    }
}

/// Nothing can try again after a drop, so each call there gets a second chance.
pub(crate) fn twice(mut call: impl FnMut() -> Result<()>) -> Result<()> {
    call().or_else(|_| call())
}
