//! How long a driver's calls take.

use pagequilt::MIB;
use pagequilt::hal::{Device, DeviceSet, PageFlags, Result, StreamHandle, VirtualMemory};
use std::time::{Duration, Instant};

const ROUNDS: usize = 31;

/// Each call's times, in the order that the calls were first made.
#[derive(Default)]
struct Stopwatch(Vec<(&'static str, Vec<Duration>)>);

impl Stopwatch {
    fn time<T>(&mut self, name: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = call();
        let elapsed = start.elapsed();
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, times)) => times.push(elapsed),
            None => self.0.push((name, vec![elapsed])),
        }
        result
    }
}

/// The median time of each call that the allocator makes, on 2 MiB or one page. After a failure,
/// what was taken goes back when the device is dropped.
pub(super) fn measure(device: &dyn Device) -> Result<Vec<(&'static str, Duration)>> {
    let mut watch = Stopwatch::default();
    let stream = device.streams().create_stream()?;
    for _ in 0..ROUNDS {
        if let Some(memory) = device.virtual_memory() {
            page_life(&mut watch, memory, DeviceSet::only(device.ordinal()))?;
        }
        allocations(&mut watch, device, stream)?;
        let streams = device.streams();
        let fence = watch.time("record_fence", || streams.record_fence(stream))?;
        watch.time("fence_passed", || streams.fence_passed(fence))?;
        watch.time("wait_on_device", || streams.wait_on_device(stream, fence))?;
        watch.time("synchronize_stream", || streams.synchronize_stream(stream))?;
        streams.release_fence(fence);
    }
    device.ordered_memory().map_or(Ok(()), |memory| memory.trim_to(0))?;
    device.streams().release_stream(stream)?;
    let median = |(name, mut times): (_, Vec<_>)| (name, *times.select_nth_unstable(ROUNDS / 2).1);
    Ok(watch.0.into_iter().map(median).collect())
}

fn page_life(watch: &mut Stopwatch, memory: &dyn VirtualMemory, own: DeviceSet) -> Result<()> {
    let bytes = memory.granularity().max(2 * MIB);
    let at = watch.time("reserve", || memory.reserve(bytes))?;
    let page = watch.time("create_page", || memory.create_page(bytes, PageFlags::empty()))?;
    watch.time("map", || memory.map(at, bytes, page))?;
    watch.time("grant_access", || memory.grant_access(at, bytes, own))?;
    watch.time("unmap", || memory.unmap(at, bytes))?;
    watch.time("release_page", || memory.release_page(page))?;
    watch.time("unreserve", || memory.unreserve(at, bytes))
}

fn allocations(watch: &mut Stopwatch, device: &dyn Device, stream: StreamHandle) -> Result<()> {
    let bytes = 2 * MIB;
    if let Some(memory) = device.plain_memory() {
        let at = watch.time("allocate", || memory.allocate(bytes))?;
        watch.time("free", || memory.free(at, bytes))?;
    }
    if let Some(memory) = device.ordered_memory() {
        let at = watch.time("allocate_on", || memory.allocate_on(stream, bytes))?;
        watch.time("free_on", || memory.free_on(stream, at, bytes))?;
    }
    Ok(())
}
