use crate::*;
use pagequilt::hal::{DeviceFences, Graphs, Transfer};

#[test]
fn a_device_fence_passes_only_once_every_stream_has_finished() {
    let rig = Rig::manual();
    let (gpu, first, second) = (&rig.gpu, rig.back(0), rig.back(1));
    gpu.fill(rig.a, first, PAGE, 1).unwrap();
    gpu.fill(rig.b, second, PAGE, 2).unwrap();
    let fence = gpu.record_device_fence().unwrap();
    gpu.finish(rig.a);
    assert_eq!(gpu.fence_passed(fence), Ok(false));
    gpu.unmap(first, PAGE).unwrap();
    rig.expect(&[ViolationKind::InUse]);
    assert_eq!(gpu.fence_passed(fence), Ok(true));
    gpu.unmap(second, PAGE).unwrap();
    rig.expect(&[]);
}

#[test]
fn a_wait_for_a_device_fence_orders_even_a_released_stream() {
    for rig in Rig::both_lags() {
        let (gpu, at) = (&rig.gpu, rig.back(0));
        gpu.fill(rig.a, at, PAGE, 1).unwrap();
        gpu.release_stream(rig.a).unwrap();
        gpu.wait_on_device(rig.b, gpu.record_device_fence().unwrap()).unwrap();
        gpu.fill(rig.b, at, PAGE, 2).unwrap();
        rig.expect(&[]);
    }
}

#[test]
fn a_device_fence_does_not_cover_later_work() {
    for rig in Rig::both_lags() {
        let (gpu, at) = (&rig.gpu, rig.back(0));
        let fence = gpu.record_device_fence().unwrap();
        gpu.fill(rig.a, at, PAGE, 1).unwrap();
        assert_eq!(gpu.fence_passed(fence), Ok(true));
        gpu.unmap(at, PAGE).unwrap();
        rig.expect(&[ViolationKind::InUse]);
    }
}

#[test]
fn a_device_fence_breaks_a_capture_unless_it_is_suspended() {
    let rig = Rig::idle();
    let (gpu, other_allocator) = (&rig.gpu, rig.gpu.clone());
    other_allocator.suspend_device_fences();
    gpu.begin_capture(rig.a).unwrap();
    assert_eq!(error_of(gpu.record_device_fence()), Some(ErrorKind::Capture));
    gpu.end_capture(rig.a).unwrap();
    other_allocator.resume_device_fences();
    rig.expect(&[]);

    gpu.begin_capture(rig.a).unwrap();
    assert_eq!(error_of(gpu.record_device_fence()), Some(ErrorKind::Capture));
    assert_eq!(error_of(gpu.end_capture(rig.a)), Some(ErrorKind::Capture));
    rig.expect(&[ViolationKind::BrokenCapture]);
}

#[test]
fn suspensions_must_be_resumed_exactly() {
    let gpu = MockDevice::new(Profile::Cuda);
    gpu.suspend_device_fences();
    assert_eq!(gpu.verdict()[0].kind, ViolationKind::Leak);
    gpu.resume_device_fences();
    gpu.assert_clean();
    gpu.resume_device_fences();
    assert_eq!(gpu.verdict()[0].kind, ViolationKind::BadArgument);
}

#[test]
fn rocm_and_a_switch_take_device_fences_away() {
    let switched_off = MockDevice::builder(Profile::Cuda).device_fences(false).build();
    for gpu in [switched_off, MockDevice::new(Profile::Hip714)] {
        assert!(gpu.device_fences().is_none());
        assert_eq!(error_of(gpu.record_device_fence()), Some(ErrorKind::Unsupported));
    }
}
