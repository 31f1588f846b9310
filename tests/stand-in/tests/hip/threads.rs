//! A call leaves its thread's state, other threads' calls and other streams' captures alone.

use crate::rocm::{PAGE, Rocm, mapped};
use pagequilt::hal::{Device, ErrorKind, PageFlags};
use std::thread;
use std::time::Duration;

#[test]
fn the_current_device_and_capture_mode_are_put_back() {
    let rocm = Rocm::new("7.0");
    let thread_local_mode = 1;
    rocm.call::<&mut u32, i32>("hipThreadExchangeStreamCaptureMode", &mut { thread_local_mode });
    let device = rocm.open(1);
    let memory = device.plain_memory().unwrap();
    memory.allocate(PAGE).unwrap();
    memory.allocate(device.total_bytes()).unwrap_err();
    drop(device);

    let (mut current, mut mode) = (-1, 0);
    rocm.call::<&mut i32, i32>("hipGetDevice", &mut current);
    rocm.call::<&mut u32, i32>("hipThreadExchangeStreamCaptureMode", &mut mode);
    assert_eq!((current, mode), (0, thread_local_mode));
    assert_eq!(rocm.ask::<u64>("stand_in_peak_bytes"), 0, "nothing went to device 0");
}

#[test]
fn a_capture_survives_other_streams_calls_and_refused_ones_of_its_own() {
    let rocm = Rocm::new("7.0");
    let device = rocm.open(0);
    let (streams, graphs) = (device.streams(), device.graphs().unwrap());
    let (probe, ordered) = (device.probe().unwrap(), device.ordered_memory().unwrap());
    let [capturing, other] = [(); 2].map(|()| streams.create_stream().unwrap());
    let (base, _) = mapped(&device, 1, PageFlags::empty());

    graphs.begin_capture(capturing).unwrap();
    device.transfer().unwrap().fill(capturing, base, PAGE, 7).unwrap();
    // The first check, which loads the kernels.
    probe.check(capturing, base, PAGE, 8).unwrap();
    let fence = streams.record_fence(other).unwrap();
    streams.fence_passed(fence).unwrap();
    streams.wait_on_host(fence).unwrap();
    streams.synchronize_stream(other).unwrap();
    device.plain_memory().unwrap().allocate(PAGE).unwrap();
    ordered.free_on(other, ordered.allocate_on(other, PAGE).unwrap(), PAGE).unwrap();
    ordered.trim_to(0).unwrap();
    let refusals = [
        streams.record_fence(capturing).map(drop),
        streams.wait_on_device(capturing, fence),
        streams.synchronize_stream(capturing),
        streams.is_idle(capturing).map(drop),
        ordered.allocate_on(capturing, PAGE).map(drop),
    ];
    assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [ErrorKind::Capture; 5]);
    let graph = graphs.end_capture(capturing).unwrap();

    assert_eq!(probe.mismatches(), Ok(0));
    graphs.launch(graph, other).unwrap();
    assert_eq!(probe.mismatches(), Ok(1));
    drop(device);
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn a_fence_is_left_alone_while_its_stream_captures() {
    let rocm = Rocm::new("7.0");
    let device = rocm.open(0);
    let (streams, graphs) = (device.streams(), device.graphs().unwrap());
    let stream = streams.create_stream().unwrap();
    let [seen, unseen] = [(); 2].map(|()| streams.record_fence(stream).unwrap());
    streams.wait_on_host(seen).unwrap();

    graphs.begin_capture(stream).unwrap();
    assert_eq!([seen, unseen].map(|fence| streams.fence_passed(fence)), [Ok(true), Ok(false)]);
    assert_eq!(streams.wait_on_host(unseen).unwrap_err().kind(), ErrorKind::Capture);
    graphs.end_capture(stream).unwrap();
    streams.wait_on_host(unseen).unwrap();
    drop(device);
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn a_waiting_thread_holds_up_nobody_and_keeps_its_fence() {
    let rocm = Rocm::new("7.0");
    let device = rocm.open(0);
    let (streams, signals) = (device.streams(), device.signals().unwrap());
    let [waiting, other] = [(); 2].map(|()| streams.create_stream().unwrap());
    let (word, _) = mapped(&device, 1, PageFlags::empty());
    device.transfer().unwrap().write(other, &[0; 4], word).unwrap();
    let patience = Duration::from_secs(60);
    signals.wait_signal(waiting, word, patience).unwrap();
    let fence = streams.record_fence(waiting).unwrap();

    thread::scope(|scope| {
        scope.spawn(|| device.streams().wait_on_host(fence).unwrap());
        while rocm.ask::<usize>("stand_in_blocked_threads") == 0 {
            thread::yield_now();
        }
        streams.release_fence(fence);
        streams.record_fence(other).unwrap();
        assert_eq!(rocm.ask::<usize>("stand_in_events"), 2, "the awaited event is not reused");
        mapped(&device, 1, PageFlags::empty());
        signals.put_signal(other, word, patience).unwrap();
        signals.finish_signals(other).unwrap();
    });
    signals.finish_signals(waiting).unwrap();

    for _ in 0..10 {
        streams.release_fence(streams.record_fence(other).unwrap());
    }
    assert_eq!(rocm.ask::<usize>("stand_in_events"), 2, "idle events are reused");
}
