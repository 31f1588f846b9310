//! Driver calls that fail.

use crate::rig::*;

/// Grows, moves, borrows, waits and trims. Each step that fails is tried once more, and must work.
fn job(rig: &Rig, fault: Option<Fault>) -> u64 {
    fn retried<T>(rig: &Rig, step: impl Fn() -> Result<T>) -> T {
        step().unwrap_or_else(|error| {
            assert!(matches!(error, Error::Driver(_) | Error::OutOfMemory(_)), "{error}");
            assert_eq!(rig.mock.faults_fired(), 1, "{error}");
            rig.check().unwrap();
            step().unwrap()
        })
    }
    // The job's own fills and checks are driver calls too.
    let queue = |work: &dyn Fn() -> hal::Result<()>| retried(rig, || Ok(work()?));
    let take = |bytes, stream, word| {
        let block = retried(rig, || rig.allocate(bytes, stream));
        queue(&|| rig.mock.fill(rig.raw(stream), block.address(), bytes, word));
        Filled { block, stream, word }
    };
    let give = |block: Filled| {
        let stream = rig.raw(block.stream);
        queue(&|| rig.mock.check(stream, block.address(), block.size(), block.word));
        rig.free(block.block).unwrap();
    };

    let [a, b] = rig.streams();
    rig.mock.reset_calls();
    fault.into_iter().for_each(|fault| rig.mock.inject(fault));
    let [w, x, y, z] = [1, 2, 3, 4].map(|word| take(2 * PAGE, a, word));
    let small = take(KIB, a, 5);
    [w, y].into_iter().for_each(give);
    let moved = take(3 * PAGE + MIB, a, 6);
    rig.record_stream(&x, b).unwrap();
    [x, moved].into_iter().for_each(give);
    give(take(6 * PAGE, b, 7));
    retried(rig, || rig.trim());
    [z, small].into_iter().for_each(give);
    retried(rig, || rig.retire_stream(b));
    retried(rig, || rig.trim());
    let calls = rig.mock.total_calls() - rig.mock.calls(Call::ReleaseFence);
    rig.mock.clear_faults();
    calls
}

#[test]
fn any_one_driver_call_of_a_job_that_grows_moves_and_trims_may_fail() {
    for (profile, settings) in and_other_backings(allocating()) {
        let rig = || Rig::new(profile, &format!("limit:{},{settings}", 11 * PAGE));
        let whole = rig();
        let calls = job(&whole, None);
        let moves = settings.is_empty() && whole.config().backing == Backing::Paged;
        assert_eq!(whole.stats().page_moves > 0, moves);
        for k in 1..=calls {
            for kind in [ErrorKind::OutOfMemory, ErrorKind::Other] {
                println!("call {k} fails with {kind:?}");
                let rig = rig();
                job(&rig, Some(Fault::nth(k).with(kind)));
                assert_eq!(rig.mock.faults_fired(), 1);
                rig.trim().unwrap();
                let kept = if profile == Profile::Hip640 { rig.stats().cached_bytes } else { 0 };
                assert_eq!((rig.live(), rig.reserved()), (0, kept));
                assert_eq!(rig.mock.books().page_bytes, kept);
            }
        }
    }
}

#[test]
fn any_one_driver_call_of_a_drop_may_fail_without_a_leak() {
    for profile in allocating() {
        for k in 1.. {
            let rig = Rig::new(profile, "");
            let [stream] = rig.streams();
            rig.give_every_other(rig.take_many(3, PAGE, stream));
            rig.churn(2 * PAGE, stream);
            let device = rig.mock.clone();
            device.inject(Fault::nth(k).with(ErrorKind::Other));
            drop(rig);
            if device.faults_fired() == 0 {
                assert!(k > 3);
                break;
            }
        }
    }
}

#[test]
fn after_a_kernel_fault_requests_fail_at_once_and_free_and_drop_return() {
    for (profile, settings) in and_other_backings(allocating()) {
        let rig = Rig::new(profile, settings);
        let [a, b] = rig.streams();
        let (first, second) = (rig.take(MIB, a), rig.take(PAGE, a));
        rig.read_on(&second, b);
        rig.churn(KIB, a);
        rig.mock.lose_device();
        assert_eq!(rig.allocate(4 * PAGE, b), Err(Error::DeviceLost));
        rig.mock.reset_calls();
        assert_eq!(rig.allocate(KIB, a), Err(Error::DeviceLost), "even if it is cached");
        assert_eq!((rig.trim(), rig.poll()), (Err(Error::DeviceLost), Err(Error::DeviceLost)));
        assert_eq!(rig.mock.total_calls(), 0);
        rig.free(first.block).unwrap();
        rig.free_address(second.address()).unwrap();
        assert_eq!(rig.live(), 0);
    }
}

#[test]
fn a_device_that_is_lost_during_a_host_wait_ends_the_wait() {
    let rig = Rig::new(Profile::Cuda, "cross_stream:never");
    let [a, b] = rig.streams();
    let _never_opened = rig.mock.gate(rig.raw(a));
    rig.churn(GIB, a);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| rig.allocate(GIB, b));
        rig.await_blocked(&waiter);
        rig.mock.lose_device();
        assert_eq!(waiter.join().unwrap(), Err(Error::DeviceLost));
    });
}
