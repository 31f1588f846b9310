//! Past the limit: the shortfall on host pages, and the ways back.

use crate::rig::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

const LIMIT: u64 = 8 * PAGE;

fn rig_with(settings: &str) -> (Rig, StreamId) {
    let rig = Rig::new(Profile::Cuda, &format!("limit:{LIMIT},spill:{},{settings}", 16 * PAGE));
    let [stream] = rig.streams();
    (rig, stream)
}

/// The host pages under blocks, and all host pages, by the mock's books.
fn on_host(rig: &Rig) -> [u64; 2] {
    [rig.stats().spilled_bytes.current, rig.mock.books().host_page_bytes]
}

fn is_spilled(rig: &Rig, block: &Block) -> bool {
    rig.lookup(block.address()).unwrap().spilled
}

#[test]
fn only_the_shortfall_goes_on_host_pages() {
    let modes = ["", "cross_stream:all_finished", "cross_stream:never", "double_map:False"];
    for settings in modes {
        let (rig, stream) = rig_with(settings);
        let kept = rig.give_every_other(rig.take_many(6, PAGE, stream));
        // Three idle pages move, two are created, and two are lacking.
        let spike = rig.take(7 * PAGE, stream);
        assert_eq!((on_host(&rig), rig.reserved()), ([2 * PAGE; 2], LIMIT));
        assert!(is_spilled(&rig, &spike) && !is_spilled(&rig, &kept[0]));
        assert_eq!((rig.stats().num_spills, rig.stats().num_ooms), (1, 0));
        rig.give_all(kept.into_iter().chain([spike]));
    }
}

#[test]
fn a_request_larger_than_the_limit_ends_on_host_pages_that_are_closed_to_the_cpu() {
    let (rig, stream) = rig_with("");
    let spike = rig.take(LIMIT + PAGE, stream);
    let page = rig.mock.mappings().into_iter().find(|page| page.on_host).unwrap();
    assert_eq!((page.at.0, page.host_access), (spike.address().0 + LIMIT, false));
    rig.give(spike);
}

#[test]
fn a_full_device_spills_as_a_limit_does() {
    let rig = Rig::new(Profile::Cuda, "spill:1GiB");
    let [stream] = rig.streams();
    rig.mock.take_memory(GIB - 4 * PAGE);
    let spike = rig.take(6 * PAGE, stream);
    assert_eq!((on_host(&rig), rig.reserved()), ([2 * PAGE; 2], 4 * PAGE));
    rig.give(spike);
}

#[test]
fn the_hook_comes_first_and_only_the_first_spill_warns() {
    let (rig, stream) = rig_with("");
    let (evictable, calls) =
        (rig.allocate(LIMIT, stream).unwrap().address(), Arc::new(AtomicU32::new(0)));
    let counted = calls.clone();
    rig.set_reclaim_hook(move |allocator, _| {
        counted.fetch_add(1, Relaxed);
        allocator.free_address(evictable).is_ok()
    });
    let first = rig.take(LIMIT - PAGE, stream);
    assert_eq!(
        (on_host(&rig), calls.load(Relaxed), rig.ledger().first_spills),
        ([0; 2], 1, vec![])
    );
    rig.set_reclaim_hook(|_, _| false);
    let spilled = [2, 3].map(|pages| rig.take(pages * PAGE, stream));
    assert_eq!(rig.ledger().first_spills, [2 * PAGE]);
    rig.give_all(spilled.into_iter().chain([first]));
}

#[test]
fn small_blocks_share_a_host_page() {
    let (rig, stream) = rig_with("");
    let full = rig.take(LIMIT, stream);
    let mut crumbs = rig.take_many(100, 4 * KIB, stream);
    crumbs.extend([0, 1].map(|bytes| rig.take(bytes, stream)));
    assert_eq!(on_host(&rig), [2 * MIB; 2]);
    rig.give_all(crumbs);
    rig.settle();
    assert_eq!(on_host(&rig), [0, 2 * MIB]);
    rig.give(full);
}

#[test]
fn host_pages_serve_only_the_next_spill_and_go_at_a_trim() {
    let (rig, stream) = rig_with("");
    rig.churn(LIMIT + 2 * PAGE, stream);
    let fitting = rig.take_many(4, 2 * PAGE, stream);
    assert!(fitting.iter().all(|block| !is_spilled(&rig, block)));
    assert_eq!(on_host(&rig), [0, 2 * PAGE]);
    rig.give_all(fitting);
    rig.churn(LIMIT + 2 * PAGE, stream);
    assert_eq!(rig.mock.calls(Call::CreateHostPage), 2);
    assert_eq!((rig.trim(), on_host(&rig)), (Ok(LIMIT), [0; 2]));
}

#[test]
fn a_spike_that_repeats_needs_no_new_mapping() {
    let (rig, stream) = rig_with("");
    rig.churn(LIMIT + PAGE, stream);
    rig.churn(LIMIT + PAGE, stream);
    rig.mock.reset_calls();
    rig.churn(LIMIT + PAGE, stream);
    assert_eq!((rig.stats().num_spills, rig.mock.calls(Call::Map)), (3, 0));
}

#[test]
fn long_idle_host_pages_go_back_even_if_every_request_is_cached() {
    let (rig, stream) = rig_with("");
    rig.churn(LIMIT + PAGE, stream);
    for (seconds, kept) in [(0, PAGE), (59, PAGE), (61, 0)] {
        *rig.platform().clock.lock().unwrap() = Duration::from_secs(seconds);
        rig.churn(2 * PAGE, stream);
        assert_eq!(on_host(&rig), [0, kept], "after {seconds} s");
    }
}

#[test]
fn idle_host_pages_go_back_when_the_setting_is_lowered() {
    let (rig, stream) = rig_with("");
    let spike = rig.take(LIMIT + PAGE, stream);
    rig.churn(2 * PAGE, stream);
    rig.settle();
    for (size, kept) in [(3 * PAGE, 3 * PAGE), (0, PAGE)] {
        rig.reconfigure(&format!("spill:{size}")).unwrap();
        assert_eq!(on_host(&rig), [PAGE, kept]);
    }
    rig.give(spike);
}

#[test]
fn a_first_spill_that_fails_leaves_no_host_page() {
    let (rig, stream) = rig_with("");
    let full = rig.take(LIMIT, stream);
    rig.mock.inject(Fault::every().of(Call::Map).with(ErrorKind::Other));
    assert!(matches!(rig.allocate(2 * PAGE, stream), Err(Error::Driver(_))));
    assert_eq!((rig.mock.calls(Call::CreateHostPage), on_host(&rig)), (2, [0; 2]));
    rig.mock.clear_faults();
    rig.give(full);
}

#[test]
fn survivors_come_back_at_their_addresses_as_far_as_there_is_room() {
    for settings in ["", "cross_stream:all_finished", "double_map:False"] {
        let (rig, stream) = rig_with(settings);
        let [first, second] = [1, 7].map(|pages| rig.take(pages * PAGE, stream));
        let survivors = [2 * PAGE + MIB, 3 * MIB, KIB].map(|bytes| rig.take(bytes, stream));
        assert_eq!(rig.unspill(), Ok(3 * PAGE));
        rig.give(first);
        assert_eq!(rig.unspill(), Ok(2 * PAGE));
        rig.give(second);
        assert_eq!(rig.unspill(), Ok(0));
        for survivor in &survivors {
            assert!(!is_spilled(&rig, survivor) && !rig.mock.is_on_host(survivor.address()));
        }
        rig.give_all(survivors);
    }
}

#[test]
fn what_forbids_a_spill_fails_at_the_limit_and_is_told_why() {
    let (rig, stream) = rig_with("");
    let (full, request) = (rig.take(LIMIT, stream), Request::new(PAGE, stream));
    let refusal = |request| out_of_memory(rig.allocate_with(request)).to_string();
    assert!(refusal(request.on_device()).contains("forbids a spill"));
    let scopes = [rig.scoped_no_spill(), rig.scoped_no_spill()];
    for scope in scopes {
        assert!(refusal(request).contains("forbids a spill"));
        drop(scope);
    }
    assert_eq!(rig.allow_spill(), Err(Error::UnknownScope));
    assert_eq!(rig.allocate_with(request.waiting(Wait::NoHostWait)), Err(Error::WouldBlock));

    let options = PoolOptions::default();
    let graph = rig.pool();
    rig.end_capture(rig.begin_capture(graph).unwrap()).unwrap();
    let others = [options.shareable(), options.backing(Backing::Dedicated)];
    for pool in others.map(|options| rig.create_pool(options).unwrap()).into_iter().chain([graph]) {
        assert!(refusal(request.in_pool(pool)).contains("Only paged pools spill"));
    }
    assert!(refusal(Request::new(17 * PAGE, stream)).contains("what is left of spill"));
    rig.reconfigure("spill:0").unwrap();
    assert!(refusal(request).contains("With spill:SIZE"));
    assert_eq!(rig.mock.calls(Call::CreateHostPage), 0);
    rig.give(full);
}

#[test]
fn a_host_that_refuses_is_out_of_memory_with_nothing_lost() {
    let rig = Rig::on(mock(Profile::Cuda).host_bytes(2 * PAGE).build(), "limit:128MiB,spill:1GiB");
    let [stream] = rig.streams();
    let full = rig.take(LIMIT, stream);
    let report = out_of_memory(rig.allocate(3 * PAGE, stream));
    assert!(report.to_string().contains("The host has no memory to spill to"), "{report}");
    assert_eq!(on_host(&rig), [0; 2]);
    rig.give_all([rig.take(2 * PAGE, stream), full]);
}

#[test]
fn a_device_without_host_pages_of_its_own_refuses_the_setting() {
    let config: Config = "spill:1GiB".parse().unwrap();
    for device in [mock(Profile::Cuda).host_pages(false), mock(Profile::Cuda).integrated(true)] {
        let refusal = Error::Unsupported(Feature::HostPages);
        let opened = Allocator::new(host(&device.build()), &config, &roomy(), Vectors);
        assert_eq!(opened.unwrap_err(), refusal);
        assert_eq!(Rig::on(device.build(), "").reconfigure("spill:1GiB"), Err(refusal));
    }
}

#[test]
fn a_spilled_block_is_neither_sent_nor_captured_until_it_is_back() {
    let (rig, stream) = rig_with("exportable:True");
    let (full, pool) = (rig.take(LIMIT - PAGE, stream), rig.pool());
    let block = rig.take_in(pool, 2 * PAGE, stream);
    let refusal = Error::Spilled(block.address());
    for offset in [0, PAGE] {
        assert_eq!(rig.export_page_at(Address(block.address().0 + offset)), Err(refusal.clone()));
    }
    assert_eq!(rig.begin_capture(pool), Err(refusal));
    rig.give(full);
    assert_eq!(rig.unspill(), Ok(0));
    rig.end_capture(rig.begin_capture(pool).unwrap()).unwrap();
    rig.give(block);
}

#[test]
fn a_pause_leaves_host_pages_in_place_so_that_the_pool_fits_again() {
    let (rig, stream) = rig_with("");
    let spike = rig.take(LIMIT + PAGE, stream);
    rig.pause(rig.default_pool(), Contents::Save).unwrap();
    assert_eq!((rig.reserved(), on_host(&rig)), (0, [PAGE; 2]));
    rig.resume(rig.default_pool()).unwrap();
    rig.give(spike);
}

#[test]
fn a_spike_that_was_freed_before_a_pause_is_neither_saved_nor_resumed() {
    let (rig, stream) = rig_with("");
    let kept = rig.take(PAGE, stream);
    rig.churn(LIMIT, stream);
    rig.pause(rig.default_pool(), Contents::Save).unwrap();
    assert_eq!((rig.stats().paused_bytes, rig.mock.books().host_bytes), (PAGE, PAGE));
    rig.trim().unwrap();
    assert_eq!(on_host(&rig), [0; 2]);
    rig.resume(rig.default_pool()).unwrap();
    assert_eq!(rig.reserved(), PAGE);
    rig.give(kept);
}

#[test]
fn a_pool_that_is_released_while_paused_gives_its_host_pages_back() {
    let (rig, stream) = rig_with("");
    let pool = rig.pool();
    let spike = rig.take_in(pool, LIMIT + PAGE, stream);
    rig.pause(pool, Contents::Save).unwrap();
    rig.free(spike.block).unwrap();
    rig.release_pool(pool).unwrap();
    rig.trim().unwrap();
    assert_eq!((on_host(&rig), rig.pool_stats(pool)), ([0; 2], Err(Error::UnknownPool)));
}

#[test]
fn under_a_limit_that_was_lowered_only_the_shortfall_spills() {
    let (rig, stream) = rig_with("");
    let earlier = rig.take(LIMIT, stream);
    rig.set_limit(Limit::Bytes(4 * PAGE)).unwrap();
    rig.give(earlier);
    let spike = rig.take(5 * PAGE, stream);
    assert_eq!((on_host(&rig), rig.reserved()), ([PAGE; 2], 4 * PAGE));
    rig.give(spike);
}

#[test]
fn after_a_spill_blocks_lie_side_by_side_rather_than_on_the_short_runs_that_it_left() {
    let rig = Rig::new(Profile::Cuda, &format!("limit:{},spill:{PAGE}", 56 * PAGE));
    let [stream] = rig.streams();
    let pairs = (0..8).map(|_| [PAGE, 6 * PAGE].map(|bytes| rig.take(bytes, stream)));
    let (survivors, passing): (Vec<_>, Vec<_>) = pairs.map(|[a, b]| (a, b)).unzip();
    rig.give_all(passing);
    rig.churn(49 * PAGE, stream);
    rig.give_all(survivors);
    rig.settle();

    let blocks = rig.take_many(8, 10 * MIB, stream);
    assert_eq!(rig.stats().stranded_bytes, 0);
    rig.give_all(blocks);
}

/// Makes each driver call of `action` fail in turn: once, and from then on.
fn under_each_fault(action: impl Fn(&Rig, StreamId) -> Option<Filled>) {
    for fault in [Fault::nth, Fault::from_nth] {
        for (nth, kind) in
            (1..).flat_map(|nth| [(nth, ErrorKind::OutOfMemory), (nth, ErrorKind::Other)])
        {
            let (rig, stream) = rig_with("");
            let [passing, lasting] = [7 * PAGE, 2 * PAGE + MIB].map(|it| rig.take(it, stream));
            rig.give(passing);
            rig.mock.inject(fault(nth).with(kind));
            let extra = action(&rig, stream);
            rig.mock.clear_faults();
            rig.check().unwrap();
            let stats = rig.stats();
            assert_eq!(
                stats.active_bytes.all.current + stats.cached_bytes + stats.quarantined_bytes,
                rig.reserved() + stats.spilled_bytes.current,
                "after call {nth}"
            );
            rig.give_all(extra);
            assert_eq!(rig.unspill(), Ok(0), "after call {nth}");
            rig.give(lasting);
            rig.trim().unwrap();
            assert_eq!((rig.reserved(), on_host(&rig)), (0, [0; 2]), "after call {nth}");
            if rig.mock.faults_fired() == 0 {
                assert!(nth > 10);
                break;
            }
        }
    }
}

#[test]
fn any_call_of_a_spill_may_fail() {
    under_each_fault(|rig, stream| {
        let block = rig.allocate(9 * PAGE, stream).ok()?;
        rig.mock.clear_faults();
        Some(rig.fill(block, stream))
    });
}

#[test]
fn any_call_of_an_unspill_may_fail() {
    under_each_fault(|rig, _| rig.unspill().ok().and(None));
}
