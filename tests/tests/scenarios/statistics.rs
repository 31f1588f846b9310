//! Statistics, listings and the history.

use crate::rig::*;
use pagequilt::inspect::{Event, EventKind, Gauge};

fn parts(gauge: Gauge) -> [u64; 4] {
    [gauge.current, gauge.peak, gauge.allocated, gauge.freed]
}

#[test]
fn gauges_count_small_and_large_blocks_as_requested_and_as_rounded() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let kept = rig.take(1000, stream);
    (0..2).for_each(|_| _ = rig.churn(3 * MIB, stream));
    let stats = rig.stats();
    assert_eq!(parts(stats.allocation.all), [1, 2, 3, 2]);
    assert_eq!(parts(stats.requested_bytes.small), [1000, 1000, 1000, 0]);
    assert_eq!(parts(stats.allocated_bytes.small), [KIB, KIB, KIB, 0]);
    assert_eq!(parts(stats.allocated_bytes.large), [0, 3 * MIB, 6 * MIB, 6 * MIB]);
    assert_eq!(parts(stats.reserved_bytes.all), [18 * MIB, 18 * MIB, 18 * MIB, 0]);
    assert_eq!((stats.misses, stats.num_device_alloc, stats.stranded_bytes), (2, 2, 2 * MIB - KIB));
    rig.give(kept);
}

#[test]
fn the_accounting_equations_hold_after_every_step_and_agree_with_the_device() {
    for (profile, settings) in and_other_backings(every_profile()) {
        let rig = Rig::new(profile, settings);
        let (streams, mut random, mut live) = (rig.streams::<2>(), Random(9), Vec::new());
        for _ in 0..300 {
            let stream = streams[random.below(2) as usize];
            match (random.below(10), live.is_empty()) {
                (0, _) => rig.settle(),
                (1, false) => rig.read_on(live.last().unwrap(), stream),
                (2..=5, false) => _ = rig.give(live.swap_remove(0)),
                _ => live.push(rig.take(random.size(25), stream)),
            }
            let stats = rig.stats();
            let active = rig.live() + stats.pending_bytes;
            assert_eq!(stats.active_bytes.all.current, active);
            assert_eq!(rig.reserved(), active + stats.cached_bytes + stats.quarantined_bytes);
            if profile.has_allocator() && !profile.quirks().intersects(KEEPS_RELEASED_PAGES) {
                assert_eq!(rig.reserved(), rig.mock.reserved_bytes());
            }
        }
    }
}

#[test]
fn each_peak_is_the_highest_value_since_its_reset() {
    let gauges = |rig: &Rig| {
        let stats = rig.stats();
        let live = [stats.allocation, stats.allocated_bytes, stats.requested_bytes];
        let all = live.into_iter().chain([stats.active, stats.active_bytes]);
        all.flat_map(|by_size| [by_size.small, by_size.large, by_size.all]).collect::<Vec<_>>()
    };
    for seed in 0..4 {
        let rig = Rig::new(Profile::Cuda, "");
        let (streams, mut random, mut live) = (rig.streams::<2>(), Random(seed), Vec::new());
        let mut highest = [0; 15];
        for step in 0..1000 {
            let stream = streams[random.below(2) as usize];
            match (random.below(40), live.is_empty()) {
                (0, _) => {
                    rig.reset_peak_stats();
                    highest.fill(0);
                }
                (1, _) => drop(rig.trim()),
                (2..=8, false) => rig.read_on(live.last().unwrap(), stream),
                (9..=24, false) => _ = rig.give(live.swap_remove(step % live.len())),
                _ => live.push(rig.take(random.size(23), stream)),
            }
            for (at, gauge) in gauges(&rig).into_iter().enumerate() {
                highest[at] = highest[at].max(gauge.current);
                assert_eq!(gauge.peak, highest[at], "seed {seed}, step {step}, gauge {at}");
            }
        }
    }
}

#[test]
fn a_pending_block_is_active_but_not_allocated() {
    let rig = Rig::new(Profile::Cuda, "");
    let [a, b] = rig.streams();
    let block = rig.take(PAGE, a);
    rig.read_on(&block, b);
    let address = rig.give(block);
    rig.churn(PAGE, a);
    let stats = rig.stats();
    assert_eq!(parts(stats.allocated_bytes.all), [0, PAGE, 2 * PAGE, 2 * PAGE]);
    assert_eq!(parts(stats.active_bytes.all), [PAGE, 2 * PAGE, 2 * PAGE, PAGE]);
    assert_eq!(rig.lookup(Address(address.0 + 5)).unwrap().state, BlockState::Pending);
}

#[test]
fn peaks_and_totals_are_reset_apart() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let kept = rig.take(PAGE, stream);
    rig.churn(2 * PAGE, stream);
    rig.trim().unwrap();
    let both = || [rig.stats().allocated_bytes.all, rig.stats().reserved_bytes.all].map(parts);
    assert_eq!(both(), [[PAGE, 3 * PAGE, 3 * PAGE, 2 * PAGE]; 2]);
    rig.reset_peak_stats();
    assert_eq!(both(), [[PAGE, PAGE, 3 * PAGE, 2 * PAGE]; 2]);
    rig.reset_accumulated_stats();
    assert_eq!((both(), rig.stats().misses), ([[PAGE, PAGE, 0, 0]; 2], 0));
    rig.give(kept);
    rig.trim().unwrap();
    assert_eq!(both(), [[0, PAGE, 0, PAGE]; 2]);
}

#[test]
fn the_listing_tiles_each_region_with_live_free_and_unmapped_ranges() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let block = rig.take(3 * MIB - 1, stream);
    let listing = rig.listing();
    let states: Vec<_> = listing.iter().map(|info| info.state).collect();
    assert_eq!(states, [BlockState::Live, BlockState::Free, BlockState::Unmapped]);
    assert!(listing.windows(2).all(|pair| pair[0].address.0 + pair[0].size == pair[1].address.0));
    assert_eq!((listing[0].requested, listing[0].stream), (3 * MIB - 1, Some(stream)));
    assert_eq!(rig.lookup(Address(0)), None);
    rig.give(block);
}

fn recording(events: u32) -> Rig {
    let mut capacity = roomy();
    capacity.history = events;
    let rig = Rig::with(mock(Profile::Cuda).build(), "", capacity);
    rig.record_history(true);
    rig
}

fn history(rig: &Rig) -> Vec<Event> {
    let (mut events, mut blocks) = (Vec::new(), Vec::new());
    rig.history(&mut events, &mut blocks);
    assert_eq!(blocks, rig.listing());
    events
}

#[test]
fn the_history_tells_a_blocks_life_in_order() {
    use EventKind::*;
    let rig = recording(100);
    let ([a, b], tag) = (rig.streams(), Tag::new("kv"));
    let block = rig.allocate_with(Request::new(PAGE - 1, a).tagged(tag)).unwrap();
    let address = block.address();
    rig.free_on(block, b).unwrap();
    rig.synchronize().and(rig.trim()).unwrap();
    out_of_memory(rig.allocate(2 * GIB, a));
    let events = history(&rig);
    let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
    assert_eq!(kinds, [Map, Allocate, Use, Free, Synchronize, Unmap, OutOfMemory]);
    for (event, stream) in events[1..4].iter().zip([a, b, a]) {
        let expected = (address, PAGE - 1, Some(stream), tag);
        assert_eq!((event.address, event.size, event.stream, event.tag), expected);
    }
}

#[test]
fn the_ring_keeps_the_latest_events_while_it_records() {
    let rig = recording(4);
    let [stream] = rig.streams();
    let sizes = || history(&rig).iter().map(|event| event.size).collect::<Vec<_>>();
    (1..=10).for_each(|bytes| _ = rig.churn(bytes, stream));
    assert_eq!(sizes(), [9, 9, 10, 10]);
    rig.record_history(false);
    rig.churn(11, stream);
    assert_eq!(sizes(), [9, 9, 10, 10]);
    rig.record_history(true);
    rig.churn(12, stream);
    assert_eq!(sizes(), [12, 12]);
}

#[test]
fn a_ring_of_no_events_records_nothing() {
    let rig = recording(0);
    rig.churn(1, rig.streams::<1>()[0]);
    assert_eq!(history(&rig), []);
}

#[test]
fn the_history_tells_of_plain_segments() {
    use EventKind::*;
    let rig = recording(100);
    let pool = rig.create_pool(PoolOptions::default().backing(Backing::Plain)).unwrap();
    rig.give(rig.take_in(pool, PAGE, rig.streams::<1>()[0]));
    rig.trim().unwrap();
    let kinds: Vec<_> = history(&rig).iter().map(|event| event.kind).collect();
    assert_eq!(kinds, [SegmentAllocate, Allocate, Free, SegmentFree]);
}

#[test]
fn reading_changes_no_address() {
    let addresses = |reads: bool| {
        let rig = Rig::new(Profile::Cuda, "");
        let ([stream], mut random) = (rig.streams(), fastrand::Rng::with_seed(5));
        let (mut live, mut seen) = (Vec::new(), Vec::new());
        for _ in 0..400 {
            live.push(rig.allocate(random.u64(1..8) * 4 * KIB, stream).unwrap());
            seen.extend(live.last().map(Block::address));
            while random.u32(..5) < 2 && !live.is_empty() {
                rig.free(live.swap_remove(random.usize(..live.len()))).unwrap();
            }
            if reads {
                let free = rig.listing().into_iter().filter(|it| it.state == BlockState::Free);
                let sizes: Vec<_> = free.map(|block| block.size).collect();
                let available = rig.available(stream).unwrap();
                assert_eq!(rig.stats().cached_bytes, sizes.iter().sum());
                assert_eq!(available.largest_block, sizes.into_iter().max().unwrap_or(0));
                rig.pool_stats(rig.default_pool()).unwrap();
            }
        }
        seen
    };
    assert_eq!(addresses(true), addresses(false));
}
