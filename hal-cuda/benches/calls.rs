//! What a call through the HAL costs on device 0, and how fast fills and checks run.

use pagequilt::hal::{Device, DeviceSet, PageFlags, Result};
use pagequilt::{Address, GIB, MIB};
use pagequilt_hal_cuda::CudaDevice;
use std::time::{Duration, Instant};

const PAGE: u64 = 16 * MIB;
const BYTES: u64 = 4 * GIB;
const PAGES: u64 = BYTES / PAGE;

/// The seconds that one of `count` calls takes.
fn time(count: u64, call: impl FnMut(u64) -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(call)?;
    Ok(start.elapsed().as_secs_f64() / count as f64)
}

fn report(name: &str, count: u64, call: impl FnMut(u64) -> Result<()>) -> Result<()> {
    println!("{name:<26}{:>10.0} ns", time(count, call)? * 1e9);
    Ok(())
}

fn measure(device: &CudaDevice) -> Option<Result<()>> {
    let (memory, transfer, probe) = (device.virtual_memory()?, device.transfer()?, device.probe()?);
    let streams = device.streams();
    let run = || {
        let (stream, base) = (streams.create_stream()?, memory.reserve(BYTES)?);
        let (at, mut pages) = (|index| Address(base.0 + index * PAGE), Vec::new());
        let create = |_| memory.create_page(PAGE, PageFlags::empty()).map(|page| pages.push(page));
        report("create a 16 MiB page", PAGES, create)?;
        report("map", PAGES, |index| memory.map(at(index), PAGE, pages[index as usize]))?;
        report("grant access", PAGES, |index| {
            memory.grant_access(at(index), PAGE, DeviceSet::only(0))
        })?;

        let record = |_| streams.record_fence(stream).map(|fence| streams.release_fence(fence));
        report("record and release a fence", 100_000, record)?;
        probe.delay(stream, Duration::from_secs(1))?;
        let fence = streams.record_fence(stream)?;
        report("query a pending fence", 100_000, |_| streams.fence_passed(fence).map(drop))?;

        let fill = || transfer.fill(stream, base, BYTES, 7);
        let check = || probe.check(stream, base, BYTES, 7);
        for (name, work) in [("fill 4 GiB", &fill as &dyn Fn() -> _), ("check 4 GiB", &check)] {
            let finish = |_| work().and_then(|()| streams.synchronize_stream(stream));
            finish(0)?;
            println!("{name:<26}{:>10.0} GB/s", BYTES as f64 / time(10, finish)? / 1e9);
        }
        assert_eq!(probe.mismatches()?, 0);
        report("unmap", PAGES, |index| memory.unmap(at(index), PAGE))?;
        report("release", PAGES, |index| memory.release_page(pages[index as usize]))
    };
    Some(run())
}

fn main() -> Result<()> {
    match CudaDevice::open(0) {
        Ok(device) => {
            println!("{}", device.name());
            measure(&device).expect("the device has virtual memory and runs kernels")?;
        }
        Err(error) => println!("nothing to measure: {error}"),
    }
    Ok(())
}
