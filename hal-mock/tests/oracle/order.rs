use crate::*;
use ViolationKind::{Deadlock, InUse, Race, WrongContents};
use pagequilt::hal::{Probe, Transfer};
use std::thread;
use std::time::Duration;

#[test]
fn unordered_streams_race_on_one_shared_byte_under_either_lag() {
    for rig @ Rig { gpu, a, b, .. } in &Rig::both_lags() {
        let at = rig.back(0);
        gpu.fill(*a, at, 100, 1).unwrap();
        gpu.fill(*b, past(at, 100), 100, 2).unwrap();
        rig.expect(&[]);
        gpu.fill(*b, past(at, 99), 1, 2).unwrap();
        rig.expect(&[Race]);
    }
}

#[test]
fn a_race_is_found_through_a_second_address() {
    let rig = Rig::idle();
    let page = rig.page();
    rig.gpu.fill(rig.a, rig.place(0, page), PAGE, 1).unwrap();
    rig.gpu.check(rig.a, rig.place(5, page), PAGE, 1).unwrap();
    rig.expect(&[]);
    rig.gpu.check(rig.b, rig.at(5), 4, 1).unwrap();
    rig.expect(&[Race]);
}

#[test]
fn reads_race_with_a_write_but_not_with_each_other() {
    let rig @ Rig { gpu, a, b, .. } = &Rig::idle();
    let at = rig.back(0);
    gpu.fill(*a, at, PAGE, 1).unwrap();
    rig.order(*a, *b);
    gpu.check(*b, at, PAGE, 1).unwrap();
    gpu.check(*a, at, PAGE, 1).unwrap();
    rig.expect(&[]);
    gpu.fill(*a, at, PAGE, 2).unwrap();
    rig.expect(&[Race]);
}

#[test]
fn waits_order_work_transitively_and_only_up_to_the_fence() {
    for rig @ Rig { gpu, a, b, .. } in &Rig::both_lags() {
        let (early, late, c) = (rig.back(0), rig.back(1), gpu.create_stream().unwrap());
        gpu.fill(*a, early, PAGE, 1).unwrap();
        rig.order(*a, *b);
        gpu.fill(*a, late, PAGE, 1).unwrap();
        rig.order(*b, c);
        gpu.fill(c, early, PAGE, 2).unwrap();
        rig.expect(&[]);
        gpu.fill(c, late, PAGE, 2).unwrap();
        rig.expect(&[Race]);
    }
}

#[test]
fn what_the_host_has_seen_end_comes_before_all_later_work() {
    let ways: [fn(&Rig); 4] = [
        |rig| rig.gpu.synchronize_stream(rig.a).unwrap(),
        |rig| rig.gpu.synchronize_device().unwrap(),
        |rig| rig.gpu.wait_on_host(rig.gpu.record_fence(rig.a).unwrap()).unwrap(),
        |rig| {
            let fence = rig.gpu.record_fence(rig.a).unwrap();
            rig.gpu.finish(rig.a);
            assert!(rig.gpu.fence_passed(fence).unwrap());
        },
    ];
    for see_the_end in ways {
        for rig in Rig::both_lags() {
            rig.gpu.fill(rig.a, rig.back(0), PAGE, 1).unwrap();
            see_the_end(&rig);
            rig.gpu.fill(rig.b, rig.at(0), PAGE, 2).unwrap();
            rig.expect(&[]);
        }
    }
}

#[test]
fn seeing_work_end_does_not_order_what_was_queued_before() {
    let rig = Rig::manual();
    rig.gpu.fill(rig.a, rig.back(0), PAGE, 1).unwrap();
    rig.gpu.fill(rig.b, rig.at(0), PAGE, 2).unwrap();
    rig.gpu.synchronize_stream(rig.a).unwrap();
    rig.expect(&[Race]);
}

#[test]
fn a_new_stream_is_not_ordered_after_a_released_one() {
    let rig = Rig::idle();
    rig.gpu.fill(rig.a, rig.back(0), PAGE, 1).unwrap();
    rig.order(rig.a, rig.b);
    rig.gpu.release_stream(rig.a).unwrap();
    rig.gpu.release_stream(rig.b).unwrap();
    rig.gpu.fill(rig.gpu.create_stream().unwrap(), rig.at(0), PAGE, 2).unwrap();
    rig.expect(&[Race]);
}

#[test]
fn a_lagging_stream_really_sees_the_other_streams_write() {
    let rig @ Rig { gpu, a, b, .. } = &Rig::manual();
    gpu.fill(*a, rig.back(0), PAGE, 1).unwrap();
    gpu.check(*a, rig.at(0), PAGE, 1).unwrap();
    gpu.fill(*b, rig.at(0), 4, 2).unwrap();
    gpu.advance(*a, 1);
    gpu.finish(*b);
    assert_eq!(gpu.mismatches(), Ok(1));
    rig.expect(&[Race, Race, WrongContents]);
}

#[test]
fn a_manual_stream_runs_no_further_than_it_is_needed() {
    let Rig { gpu, a, b, .. } = Rig::manual();
    let [first, second, third] = [(); 3].map(|()| gpu.record_fence(a).unwrap());
    let passed = || [first, second, third].map(|fence| gpu.fence_passed(fence).unwrap());
    assert_eq!(passed(), [false; 3]);
    gpu.advance(a, 1);
    assert_eq!(passed(), [true, false, false]);
    gpu.wait_on_device(b, second).unwrap();
    gpu.synchronize_stream(b).unwrap();
    assert_eq!((passed(), gpu.queued(a)), ([true, true, false], 1));
    gpu.set_lag(Lag::Idle);
    assert_eq!(passed(), [true; 3]);
}

#[test]
fn a_host_wait_blocks_at_a_gate_while_other_calls_go_on() {
    for rig @ Rig { gpu, a, b, .. } in &Rig::both_lags() {
        let gate = gpu.gate(*a);
        rig.order(*a, *b);
        let fence = gpu.record_fence(*b).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| gpu.wait_on_host(fence));
            until_a_thread_blocks(gpu);
            assert_eq!(gpu.fence_passed(fence), Ok(false));
            gate.open();
            assert_eq!(waiter.join().unwrap(), Ok(()));
        });
        rig.expect(&[]);
    }
}

#[test]
fn a_gate_that_nobody_opens_is_a_deadlock() {
    let rig = Rig::on(MockDevice::builder(Profile::Cuda).patience(Duration::ZERO).build());
    let _gate = rig.gpu.gate(rig.a);
    assert_eq!(error_of(rig.gpu.synchronize_device()), Some(ErrorKind::TimedOut));
    rig.expect(&[Deadlock]);
}

#[test]
fn a_stalling_unmap_runs_the_default_stream_but_orders_nothing() {
    for (profile, left) in [(Profile::Cuda, 1), (Profile::Hip70, 0)] {
        let rig = Rig::new(profile, Lag::Manual);
        let default = rig.gpu.default_stream();
        rig.gpu.fill(default, rig.back(0), PAGE, 1).unwrap();
        rig.gpu.unmap(rig.at(0), PAGE).unwrap();
        assert_eq!(rig.gpu.queued(default), left);
        rig.expect(&[InUse]);
    }
}

#[test]
fn an_adopted_handle_names_the_same_stream() {
    let rig = Rig::idle();
    let adopted = rig.gpu.adopt_stream(rig.a);
    rig.gpu.fill(rig.a, rig.back(0), PAGE, 1).unwrap();
    rig.gpu.release_stream(rig.a).unwrap();
    rig.gpu.check(adopted, rig.at(0), PAGE, 1).unwrap();
    rig.expect(&[]);
}
