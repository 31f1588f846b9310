use crate::*;
use ViolationKind::{BrokenCapture, InUse, Unmapped};
use pagequilt::hal::{
    FenceHandle, GraphHandle, Graphs, OrderedMemory, PlainMemory, Probe, Transfer,
};

fn capture_fill(rig: &Rig, at: Address, word: u32) -> GraphHandle {
    rig.gpu.begin_capture(rig.a).unwrap();
    rig.gpu.fill(rig.a, at, PAGE, word).unwrap();
    rig.gpu.end_capture(rig.a).unwrap()
}

#[test]
fn a_replay_uses_what_is_mapped_at_launch() {
    let rig @ Rig { gpu, b, .. } = &Rig::manual();
    let graph = capture_fill(rig, rig.back(0), 9);
    gpu.unmap(rig.at(0), PAGE).unwrap();
    rig.refuses(gpu.launch(graph, *b), Unmapped);
    rig.back(0);
    gpu.launch(graph, *b).unwrap();
    gpu.release_graph(graph).unwrap();
    gpu.check(*b, rig.at(0), PAGE, 9).unwrap();
    rig.expect(&[]);
}

#[test]
fn a_queued_replay_keeps_its_memory_in_use() {
    let rig = Rig::idle();
    rig.gpu.launch(capture_fill(&rig, rig.back(0), 9), rig.b).unwrap();
    rig.gpu.unmap(rig.at(0), PAGE).unwrap();
    rig.expect(&[InUse]);
}

#[test]
fn calls_that_cannot_be_captured_break_the_capture() {
    let calls: [fn(&Rig, FenceHandle) -> Result<()>; 8] = [
        |rig, _| rig.gpu.record_fence(rig.a).map(drop),
        |rig, fence| rig.gpu.wait_on_device(rig.a, fence),
        |rig, _| rig.gpu.synchronize_stream(rig.a),
        |rig, _| rig.gpu.synchronize_device(),
        |rig, _| rig.gpu.mismatches().map(drop),
        |rig, _| rig.gpu.read(rig.a, rig.back(0), &mut [0]),
        |rig, _| rig.gpu.free(rig.gpu.allocate(1)?, 1),
        |rig, _| rig.gpu.allocate_on(rig.a, 1).map(drop),
    ];
    for call in calls {
        let rig = Rig::idle();
        let fence = rig.gpu.record_fence(rig.b).unwrap();
        rig.gpu.begin_capture(rig.a).unwrap();
        assert_eq!(error_of(call(&rig, fence)), Some(ErrorKind::Capture));
        assert_eq!(rig.gpu.is_capturing(rig.a), Ok(true));
        assert_eq!(error_of(rig.gpu.end_capture(rig.a)), Some(ErrorKind::Capture));
        assert_eq!(rig.gpu.is_capturing(rig.a), Ok(false));
        rig.expect(&[BrokenCapture]);
    }
}

#[test]
fn mapping_and_fencing_elsewhere_leave_a_capture_intact() {
    let rig @ Rig { gpu, a, b, .. } = &Rig::idle();
    let earlier = gpu.record_fence(*a).unwrap();
    gpu.begin_capture(*a).unwrap();
    gpu.unmap(rig.back(0), PAGE).unwrap();
    assert_eq!(gpu.fence_passed(earlier), Ok(true));
    gpu.wait_on_host(gpu.record_fence(*b).unwrap()).unwrap();
    gpu.end_capture(*a).unwrap();
    rig.expect(&[]);
}

#[test]
fn a_capture_that_the_program_breaks_is_no_violation() {
    let rig @ Rig { gpu, a, .. } = &Rig::idle();
    gpu.begin_capture(*a).unwrap();
    gpu.break_capture(*a);
    assert_eq!(error_of(gpu.fill(*a, rig.back(0), 1, 0)), Some(ErrorKind::Capture));
    assert_eq!(error_of(gpu.end_capture(*a)), Some(ErrorKind::Capture));
    rig.expect(&[]);
}

#[test]
fn a_capture_ends_on_the_thread_that_began_it() {
    let rig = Rig::idle();
    std::thread::scope(|scope| _ = scope.spawn(|| rig.gpu.begin_capture(rig.a).unwrap()));
    assert!(rig.gpu.end_capture(rig.a).is_err());
    rig.expect(&[BrokenCapture]);
}

#[test]
fn on_rocm_a_capture_hides_its_streams_unseen_fences() {
    let rig @ Rig { gpu, a, b, .. } = &Rig::new(Profile::Hip70, Lag::Idle);
    let [seen, unseen, elsewhere] = [a, a, b].map(|stream| gpu.record_fence(*stream).unwrap());
    let passed = || [seen, unseen, elsewhere].map(|fence| gpu.fence_passed(fence).unwrap());
    gpu.wait_on_host(seen).unwrap();
    gpu.begin_capture(*a).unwrap();
    assert_eq!(passed(), [true, false, true]);
    assert_eq!(error_of(gpu.wait_on_host(unseen)), Some(ErrorKind::Capture));
    gpu.end_capture(*a).unwrap();
    assert_eq!(passed(), [true; 3]);
    rig.expect(&[]);
}
