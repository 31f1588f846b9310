//! Shrunk programs that once failed. The model makes the checks.

use pagequilt::config::{Backing, CrossStream, Limit};
use pagequilt::{KIB, MIB};
use pagequilt_hal_mock::{Call, Lag, Profile};
use pagequilt_model::Op::*;
use pagequilt_model::*;

fn run(adjust: impl FnOnce(&mut Setup), ops: &[Op]) {
    let mut program = Program { ops: ops.to_vec(), ..Program::default() };
    adjust(&mut program.setup);
    assert_eq!(program.run(), ops.len());
}

fn allocate(stream: u8, size: Size) -> Op {
    Allocate { stream, size }
}

fn free(block: u8) -> Op {
    Free { block, by: FreeBy::Handle }
}

fn fail_always(of: Calls) -> Op {
    Fail(Failure { after: 0, of, with: Cause::Other, repeats: true })
}

#[test]
fn an_aligned_ordered_block_ends_where_the_drivers_allocation_does() {
    let options = Options { alignment_log2: Some(15), ..Options::default() };
    let aligned = AllocateWith { stream: 1, size: Size::Bytes(63696), options };
    let ops = [allocate(1, Size::Bytes(2999)), aligned];
    run(|setup| (setup.address_seed, setup.config.backing) = (1, Backing::Ordered), &ops);
}

#[test]
fn the_smallest_plain_segment_holds_a_block_however_it_is_aligned() {
    let adjust = |setup: &mut Setup| {
        (setup.profile, setup.address_seed) = (Profile::NoVirtualMemory, 4);
        setup.config.limit = Limit::Bytes(4 * KIB);
    };
    run(adjust, &[allocate(0, Size::Bytes(1))]);
}

#[test]
fn a_misaligned_segment_makes_room_for_its_replacement() {
    let adjust = |setup: &mut Setup| {
        (setup.address_seed, setup.config.backing) = (3, Backing::Plain);
        (setup.config.cross_stream, setup.config.limit) =
            (CrossStream::Never, Limit::Bytes(107 * MIB));
        setup.config.max_split_size = 20 * MIB;
    };
    run(adjust, &[allocate(1, Size::Quarters(18)), free(0), allocate(1, Size::Quarters(13))]);
}

#[test]
fn too_few_slots_to_move_pages_is_not_out_of_memory() {
    for blocks in 40..=96 {
        let adjust = |setup: &mut Setup| {
            (setup.total_bytes, setup.tables) = (64 * MIB, Tables::Blocks(blocks));
            (setup.config.large_page_size, setup.config.slack) = (2 * MIB, f64::INFINITY);
        };
        let mut ops = vec![allocate(0, Size::Quarters(7)); 14];
        ops.extend((0..7).map(free));
        ops.push(allocate(0, Size::Share(120)));
        run(adjust, &ops);
    }
}

#[test]
fn a_finished_ordered_block_does_not_queue_behind_its_stream() {
    let unwaited = Stream(StreamOp::Register { foreign: false, never_waited_for: true });
    let ops = [unwaited, allocate(2, Size::Small(142)), Use { block: 0, stream: 0 }];
    run(|setup| setup.config.backing = Backing::Ordered, &ops);
}

#[test]
fn a_drop_keeps_the_addresses_that_it_cannot_unmap() {
    run(|_| {}, &[fail_always(Calls::Mapping(3))]);
}

#[test]
fn a_request_that_may_not_wait_unmaps_nothing_where_that_stalls() {
    let options = Options { patience: Patience::NoHostWait, ..Options::default() };
    let (one, two) = (allocate(0, Size::Pages(0, 0)), allocate(0, Size::Pages(1, 0)));
    let hurried = AllocateWith { stream: 0, size: Size::Pages(3, 0), options };
    let ops = [one, one, free(0), two, Stream(StreamOp::FinishAll), hurried];
    run(|setup| (setup.profile, setup.config.slack) = (Profile::Hip62, 0.0), &ops);
}

#[test]
fn an_empty_pool_resumes_above_the_limit() {
    let (create, pause) = (Pool(PoolOp::CreatePaged), Pool(PoolOp::Pause { pool: 1, save: false }));
    let (lower, resume) = (Care(CareOp::Limit(1)), Pool(PoolOp::Resume(0)));
    run(|_| {}, &[allocate(0, Size::Pages(0, 0)), create, pause, lower, resume]);
}

#[test]
fn a_driver_that_frees_by_reservation_gets_whole_regions_back() {
    let pool =
        Pool(PoolOp::Create { source: Source::Paged, pinning: Pinning::Shareable, limit: None });
    let route = Pool(PoolOp::BeginRoute { pool: 1, stream: None });
    let six_pages = allocate(0, Size::Pages(5, 0));
    let ops = [six_pages, six_pages, free(0), free(0), pool, route, allocate(0, Size::Pages(4, 0))];
    run(|setup| setup.profile = Profile::Hip72, &ops);
}

#[test]
fn a_full_device_is_asked_again_once_smaller_pages_have_gone_back() {
    let adjust = |setup: &mut Setup| {
        (setup.lag, setup.total_bytes) = (Lag::Idle, 192 * MIB);
        (setup.config.limit, setup.config.large_page_size) = (Limit::Bytes(u64::MAX), 32 * MIB);
    };
    let (held, small) = (Free { block: 0, by: FreeBy::Stream(0) }, Size::Small(172));
    let everything = allocate(0, Size::Pages(5, -45));
    run(adjust, &[allocate(1, small), held, allocate(0, small), free(0), everything]);
}

#[test]
fn a_request_that_may_not_wait_leaves_outgrown_pages_mapped_where_unmapping_stalls() {
    let options = Options { patience: Patience::NoHostWait, ..Options::default() };
    let hurried = AllocateWith { stream: 0, size: Size::Pages(2, 0), options };
    let ops = [allocate(0, Size::Quarters(1)), free(0), Care(CareOp::Synchronize), hurried];
    run(|setup| (setup.profile, setup.config.small_pages_until) = (Profile::Hip62, 16 * MIB), &ops);
}

#[test]
fn a_restore_revives_a_block_over_a_small_one_that_it_has_just_freed() {
    let options = Options { pool: Some(1), ..Options::default() };
    let small = |bytes| AllocateWith { stream: 0, size: Size::Bytes(bytes), options };
    let (create, capture) =
        (Pool(PoolOp::CreatePaged), Graph(GraphOp::Begin { pool: 0, stream: 0 }));
    let (checkpoint, restore) = (Graph(GraphOp::Checkpoint(0)), Graph(GraphOp::Restore(0)));
    // The first request sets up the stream's free lists before the capture pins the pool.
    let ops = [create, small(9000), capture, checkpoint, free(0), small(4000), restore];
    run(|_| {}, &ops);
}

#[test]
fn a_drop_that_cannot_wait_leaves_imports_mapped_under_their_work() {
    let export = Share(ShareOp::PartnerExports(Size::Pages(0, 0)));
    let import = Share(ShareOp::Import { loan: 0, stream: 0, pages: u8::MAX });
    let wait = Call::ALL.iter().position(|&call| call == Call::SynchronizeDevice).unwrap();
    let ops = vec![export, import, fail_always(Calls::One(wait as u8))];
    assert_eq!(Program { ops, abrupt: true, ..Program::default() }.run(), 3);
}

#[test]
fn a_stream_that_is_recorded_for_an_empty_buffer_holds_the_pages_that_come_later() {
    let ops = [
        GrowableOp::Create { stream: 0, pool: 0, large_pages: false, max: 32 },
        GrowableOp::Use { buffer: 0, stream: 1 },
        GrowableOp::Grow { buffer: 0, len: u8::MAX },
        GrowableOp::Shrink { buffer: 0, len: 64 },
        GrowableOp::Grow { buffer: 0, len: u8::MAX },
    ];
    run(|_| {}, &ops.map(Growable));
}

#[test]
fn a_request_goes_on_while_the_hook_frees_blocks_and_ends_once_it_only_claims_to() {
    for lies in [false, true] {
        run(|_| {}, &[Care(CareOp::EvictMany { lies })]);
        run(|_| {}, &[allocate(1, Size::Pages(0, 0)), Care(CareOp::EvictMany { lies })]);
    }
}

#[test]
fn a_pool_resumes_with_room_only_for_its_live_blocks() {
    let options = Options { pool: Some(1), ..Options::default() };
    let in_pool = |pages| AllocateWith { stream: 0, size: Size::Pages(pages, 0), options };
    let (pause, others) =
        (Pool(PoolOp::Pause { pool: 1, save: true }), allocate(0, Size::Pages(5, 0)));
    for freeing in [[free(1), pause], [pause, free(1)]] {
        let before = [Pool(PoolOp::CreatePaged), in_pool(1), in_pool(5)];
        run(|_| {}, &[&before[..], &freeing, &[others, others, Pool(PoolOp::Resume(0))]].concat());
    }
}

#[test]
fn a_lowered_limit_bounds_what_the_cache_serves_and_keeps() {
    let (two_pages, lower) = (allocate(0, Size::Pages(1, 0)), Care(CareOp::Limit(64)));
    let before = [&[two_pages; 6][..], &[lower], &[free(0); 6]].concat();
    run(|_| {}, &[&before[..], &[two_pages; 6]].concat());
    run(|_| {}, &[&before[..], &[Care(CareOp::Synchronize)]].concat());
}

#[test]
fn the_memory_of_abandoned_streams_does_not_pile_up() {
    let job = Job { size: 0, foreign: true, last_use: LastUse::Own, ending: Ending::Abandoned };
    for mode in [CrossStream::Finished, CrossStream::Wait, CrossStream::AllFinished] {
        for lag in [Lag::Idle, Lag::Manual] {
            run(|setup| (setup.lag, setup.config.cross_stream) = (lag, mode), &[Repeat(job)]);
        }
    }
}

#[test]
fn memory_that_is_freed_on_another_foreign_stream_does_not_pile_up() {
    let job =
        Job { size: 0, foreign: true, last_use: LastUse::FreeOnOther, ending: Ending::Forgotten };
    for lag in [Lag::Idle, Lag::Manual] {
        run(|setup| setup.lag = lag, &[Repeat(job)]);
    }
}

#[test]
fn a_capture_has_the_memory_of_an_aborted_one_whose_pool_was_released() {
    for backing in [Backing::Paged, Backing::Plain] {
        run(
            |setup| setup.config.backing = backing,
            &[Graph(GraphOp::Retry { stream: 0, share: 150 })],
        );
    }
}

#[test]
fn reading_the_statistics_changes_no_address() {
    run(|setup| setup.compares_looks = true, &(1000..1008).map(Burst).collect::<Vec<_>>());
}

#[test]
fn garbage_collection_releases_the_pages_that_have_been_idle_the_longest() {
    let pages = |count: u8| allocate(0, Size::Pages(count - 1, 0));
    let adjust = |setup: &mut Setup| {
        (setup.lag, setup.config.slack) = (Lag::Idle, f64::INFINITY);
        setup.config.garbage_collection_threshold = Some(0.6);
    };
    // A small request between the two frees, since only a miss tells their times apart.
    for [older, newer] in [[0, 1], [2, 0]] {
        let before = [pages(2), pages(1), pages(1), pages(1)];
        let freeing = [free(older), allocate(0, Size::Small(1)), free(newer)];
        run(adjust, &[&before[..], &freeing, &[pages(5)]].concat());
    }
}

#[test]
fn smaller_pages_are_advised_only_if_there_are_any() {
    let tight =
        |setup: &mut Setup| (setup.total_bytes, setup.config.large_page_size) = (12 * MIB, 2 * MIB);
    let over_half_a_page = allocate(0, Size::Small(255));
    run(
        |setup| {
            tight(setup);
            setup.config.guard = true
        },
        &[over_half_a_page; 7],
    );
    let halves =
        [&[allocate(0, Size::Quarters(1)); 12][..], &[0, 1, 2, 3, 4, 5].map(free)].concat();
    run(tight, &[&halves[..], &[allocate(0, Size::Pages(0, 0))]].concat());
}

#[test]
fn a_capture_that_keeps_idle_segments_from_being_freed_is_named() {
    let capture = Graph(GraphOp::Begin { pool: 0, stream: 0 });
    let (large, finish) = (allocate(0, Size::Share(255)), Care(CareOp::Synchronize));
    let ops = [large, large, free(0), free(0), finish, capture, large];
    run(|setup| setup.config.backing = Backing::Plain, &ops);
}

#[test]
fn a_segment_that_no_live_block_uses_is_not_blamed_as_stranded() {
    let adjust = |setup: &mut Setup| {
        (setup.total_bytes, setup.address_seed) = (160 * MIB, 4);
        (setup.config.backing, setup.config.limit) = (Backing::Plain, Limit::Fraction(0.5));
        setup.config.large_page_size = 8 * MIB;
    };
    let options = Options { patience: Patience::NoHostWait, ..Options::default() };
    let first = AllocateWith { stream: 0, size: Size::Share(150), options };
    let (second, capture) = (allocate(0, Size::Quarters(93)), Graph(GraphOp::BeginWithoutPool(1)));
    run(adjust, &[first, second, capture, free(0), allocate(1, Size::Quarters(239))]);
}

#[test]
fn the_limit_bounds_ordered_blocks_while_the_drivers_pool_is_past_it() {
    let adjust = |setup: &mut Setup| {
        (setup.total_bytes, setup.config.large_page_size) = (128 * MIB, 4 * MIB);
        (setup.config.backing, setup.config.limit) = (Backing::Ordered, Limit::Fraction(0.5));
    };
    let before = [allocate(0, Size::Quarters(20)), allocate(0, Size::Share(113)), free(0)];
    let after = [
        Stream(StreamOp::Create),
        allocate(1, Size::Pages(5, 50)),
        allocate(2, Size::Quarters(12)),
    ];
    run(adjust, &[before, after].concat());
}

#[test]
fn a_reservation_that_lands_on_a_paused_pools_addresses_is_not_leaked() {
    let fail_once = |call| {
        Fail(Failure { after: 0, of: Calls::Named(call), with: Cause::Other, repeats: false })
    };
    let options = Options { pool: Some(1), ..Options::default() };
    let ops = [
        Pool(PoolOp::CreatePaged),
        AllocateWith { stream: 0, size: Size::Small(1), options },
        fail_always(Calls::Named(Call::ReserveAt)),
        Pool(PoolOp::Pause { pool: 1, save: false }),
        fail_once(Call::Unreserve),
        allocate(0, Size::Small(1)),
    ];
    run(|setup| setup.profile = Profile::Hip72, &ops);
}

#[test]
fn random_programs_that_found_a_fault() {
    let without_faults = [
        5_018_540, // A buffer takes idle pages once the device turns out to be full.
        5_047_484, // A segment that rounding made oversize serves its request again.
        5_148_323, // No plan makes a request that may not wait unmap on a driver that stalls.
        5_167_553, // Under `cross_stream:wait`, what foreign streams left does not pile up.
    ];
    let with_faults = [
        5_004_007, // An import that fails during a capture leaks no page.
        5_004_552, // Memory is still cached after a prewarm over a lowered limit.
        5_011_139, // A released graph's memory is not blamed on its owner.
        5_047_505, // The limit holds when the driver will not say what its pool has.
        5_131_081, // A segment at a paused pool's addresses is not freed during a capture.
        5_187_214, // Nor during one that nobody declared.
        5_146_290, // What a driver gives back with the addresses counts as room.
        5_319_658, // Unmapping an import's leftovers waits for no stream that forbids it.
        5_338_279, // The driver's pool gets no block at the addresses that a paused pool has lost.
    ];
    let off = without_faults.map(|seed| Program::from_seed(seed, Faults::Off));
    for program in off.into_iter().chain(with_faults.map(|it| Program::from_seed(it, Faults::On))) {
        assert_eq!(program.run(), program.ops.len());
    }
}

#[test]
fn random_programs_that_found_a_fault_in_spilling() {
    let seeds = [
        (6_000_605, Faults::On),  // The page of a copy that failed is counted.
        (6_004_428, Faults::On),  // Idle pages serve a spill under a limit that was lowered.
        (6_008_419, Faults::Off), // A freed block's host pages make no room under such a limit.
        (6_013_924, Faults::On),  // A pool that is released while paused gives up its host pages.
        (6_074_495, Faults::Off), // Spilled blocks go back though the table of blocks is full.
        (6_098_611, Faults::Off), // Free ends of host pages take no room under a lowered limit.
    ];
    for (seed, faults) in seeds {
        let program = Program::spilling_from_seed(seed, faults);
        assert_eq!(program.run(), program.ops.len(), "seed {seed}");
    }
}
