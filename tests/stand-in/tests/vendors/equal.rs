//! Vendors are equal: what is asked of one is asked of the other.

use crate::with_drivers;
use pagequilt::hal::Device;
use pagequilt::{Address, MIB};
use pagequilt_conformance::{Outcome, Suite};
use pagequilt_hal_cuda::CudaDevice;
use pagequilt_hal_hip::HipDevice;
use std::sync::Arc;
use std::time::Duration;

fn missing_capabilities(device: &dyn Device) -> Vec<&'static str> {
    let all = [
        ("virtual memory", device.virtual_memory().is_some()),
        ("plain memory", device.plain_memory().is_some()),
        ("ordered memory", device.ordered_memory().is_some()),
        ("transfer", device.transfer().is_some()),
        ("host memory", device.host_memory().is_some()),
        ("probe", device.probe().is_some()),
        ("graphs", device.graphs().is_some()),
        ("sharing", device.sharing().is_some()),
        ("signals", device.signals().is_some()),
    ];
    all.into_iter().filter(|(_, present)| !present).map(|(name, _)| name).collect()
}

#[test]
fn rule_5_neither_vendor_lacks_a_capability_that_the_other_has() {
    with_drivers(|| {
        let (cuda, hip) = (CudaDevice::open(0).unwrap(), HipDevice::open(0).unwrap());
        assert_eq!([missing_capabilities(&cuda), missing_capabilities(&hip)], [[""; 0]; 2]);
    });
}

/// Whether a captured check of a ragged range notices a wrong byte at this offset from its start.
fn check_notices(device: &dyn Device, wrong: Option<u64>) -> bool {
    const WORD: u32 = 0x0403_0201;
    let (transfer, graphs) = (device.transfer().unwrap(), device.graphs().unwrap());
    let (probe, stream) = (device.probe().unwrap(), device.streams().create_stream().unwrap());
    let at = Address(device.plain_memory().unwrap().allocate(65 * MIB).unwrap().0 + 3);
    graphs.begin_capture(stream).unwrap();
    probe.check(stream, at, RAGGED_BYTES, WORD).unwrap();
    let graph = graphs.end_capture(stream).unwrap();

    transfer.fill(stream, at, RAGGED_BYTES, WORD).unwrap();
    if let Some(offset) = wrong {
        transfer.write(stream, &[0], Address(at.0 + offset)).unwrap();
    }
    graphs.launch(graph, stream).unwrap();
    probe.mismatches().unwrap() > 0
}

/// From an address that ends in 3: a head of 13 bytes, whole vectors, and a tail of 5.
const RAGGED_BYTES: u64 = 13 + 64 * MIB + 5;

macro_rules! tests_of {
    ($vendor:ident, $device:ident) => {
        mod $vendor {
            use super::*;

            #[test]
            fn passes_every_conformance_case() {
                with_drivers(|| {
                    let suite = Suite::new(Arc::new($device::open(0).unwrap()));
                    let mut fine = vec![Outcome::Passed];
                    // HIP has no fence for the whole device, and the allocator does without.
                    if stringify!($vendor) == "hip" {
                        fine.push(Outcome::Skipped("no DeviceFences".into()));
                    }
                    let failures = suite.run_all().filter(|(_, it)| !fine.contains(it));
                    let failures: Vec<_> = failures.map(|(case, it)| (case.name(), it)).collect();
                    assert!(failures.is_empty(), "{failures:#?}");
                });
            }

            #[test]
            fn a_captured_check_sees_every_part_of_its_range() {
                with_drivers(|| {
                    assert!(!check_notices(&$device::open(0).unwrap(), None));
                    let [tail, last] = [RAGGED_BYTES - 5, RAGGED_BYTES - 1];
                    for offset in [0, 12, 13, 18, 23, 28, 37 * MIB, tail - 1, tail, last] {
                        assert!(
                            check_notices(&$device::open(0).unwrap(), Some(offset)),
                            "{offset}"
                        );
                    }
                });
            }

            #[test]
            fn an_adopted_streams_fence_outlives_the_stream() {
                with_drivers(|| {
                    let (owner, device) = ($device::open(0).unwrap(), $device::open(0).unwrap());
                    let (streams, transfer) = (device.streams(), device.transfer().unwrap());
                    let (theirs, reader) =
                        (owner.streams().create_stream(), streams.create_stream());
                    let raw = owner.raw_stream(theirs.unwrap()).unwrap();
                    // SAFETY: the handle is not used once its stream is gone.
                    let stream = unsafe { device.adopt_raw_stream(raw) }.unwrap();
                    let at = device.plain_memory().unwrap().allocate(4).unwrap();
                    device.probe().unwrap().delay(stream, Duration::from_millis(50)).unwrap();
                    transfer.fill(stream, at, 4, 0x0707_0707).unwrap();
                    let fence = streams.record_fence(stream).unwrap();
                    owner.streams().release_stream(theirs.unwrap()).unwrap();

                    let mut found = [0; 4];
                    streams.wait_on_host(fence).unwrap();
                    transfer.read(reader.unwrap(), at, &mut found).unwrap();
                    assert_eq!(found, [7; 4]);
                });
            }

            #[test]
            fn describes_itself_and_adopts_the_null_stream() {
                with_drivers(|| {
                    let (count, device) = ($device::count().unwrap(), $device::open(0).unwrap());
                    assert!($device::open(count).is_err() && !device.name().is_empty());
                    assert!($device::driver_version().unwrap() >= (6, 0));
                    // SAFETY: the null stream is always alive.
                    let stream = unsafe { device.adopt_raw_stream(std::ptr::null_mut()) }.unwrap();
                    assert!(device.raw_stream(stream).unwrap().is_null());

                    let pool = device.ordered_memory().unwrap();
                    pool.free_on(stream, pool.allocate_on(stream, MIB).unwrap(), MIB).unwrap();
                    device.streams().synchronize_stream(stream).unwrap();
                    assert_eq!(device.streams().is_idle(stream), Ok(true));
                    pool.trim_to(0).unwrap();
                    assert!(device.held_bytes() == 0 && device.peak_held_bytes() >= MIB);
                    // Left for the drop.
                    pool.allocate_on(stream, MIB).unwrap();
                });
            }
        }
    };
}
tests_of!(cuda, CudaDevice);
tests_of!(hip, HipDevice);
