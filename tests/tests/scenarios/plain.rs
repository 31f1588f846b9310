//! Cached segments from the driver's ordinary allocation.

use crate::rig::*;

fn plain(profile: Profile, settings: &str) -> (Rig, [StreamId; 2]) {
    let rig = Rig::new(profile, &format!("expandable_segments:False,{settings}"));
    let streams = rig.streams();
    (rig, streams)
}

#[test]
fn segments_come_in_three_sizes_and_are_split_and_merged() {
    for profile in allocating() {
        let (rig, [stream, _]) = plain(profile, "");
        let blocks = [KIB, KIB, 3 * MIB, 3 * MIB, 31 * MIB].map(|bytes| rig.take(bytes, stream));
        let stats = rig.stats();
        assert_eq!((stats.segment.all.current, rig.reserved()), (3, (2 + 20 + 32) * MIB));
        assert_eq!(stats.inactive_split_bytes.all.current, rig.reserved() - rig.live());
        rig.give_all(blocks);
        rig.churn(20 * MIB, stream);
        assert_eq!(rig.stats().inactive_split.all.current, 0);
        assert_eq!((rig.mock.calls(Call::Allocate), rig.mock.calls(Call::Reserve)), (3, 0));
    }
}

#[test]
fn a_recorded_use_keeps_a_plain_block_from_reuse_and_from_trim() {
    for profile in allocating() {
        let (rig, [a, b]) = plain(profile, "");
        let block = rig.take(32 * MIB, a);
        rig.read_on(&block, b);
        assert_ne!(rig.give(block), rig.churn(32 * MIB, a));
        assert_eq!(rig.trim(), Ok(64 * MIB));
        assert_eq!(rig.mock.queued(rig.raw(b)), 0);
    }
}

#[test]
fn trim_returns_only_segments_that_are_wholly_free() {
    let (rig, [stream, _]) = plain(Profile::Cuda, "");
    let kept = rig.take(3 * MIB, stream);
    rig.churn(64 * MIB, stream);
    assert_eq!((rig.trim(), rig.stats().stranded_bytes), (Ok(64 * MIB), 17 * MIB));
    rig.give(kept);
}

#[test]
fn at_the_limit_idle_segments_go_and_a_smaller_one_is_taken() {
    for profile in allocating() {
        let (rig, [stream, _]) = plain(profile, "limit:100MiB");
        rig.churn(60 * MIB, stream);
        rig.give_all([rig.take(96 * MIB, stream), rig.take(3 * MIB, stream)]);
        assert_eq!(rig.mock.peak_reserved_bytes(), 100 * MIB);
    }
}

#[test]
fn blocks_of_the_max_split_size_are_reused_whole_or_not_at_all() {
    let (rig, [stream, _]) = plain(Profile::Cuda, "max_split_size_mb:64");
    let address = rig.churn(100 * MIB, stream);
    assert_ne!(rig.churn(30 * MIB, stream), address);
    assert_ne!(rig.churn(70 * MIB, stream), address);
    let block = rig.take(90 * MIB, stream);
    assert_eq!((block.address(), rig.live()), (address, 100 * MIB));
    let stats = rig.stats();
    assert_eq!((stats.oversize_allocations.current, stats.oversize_segments.current), (1, 2));
    rig.give(block);
    assert_eq!(rig.stats().oversize_allocations.current, 0);
}

#[test]
fn sizes_round_up_to_steps_of_an_octave() {
    let (rig, [stream, _]) = plain(Profile::Cuda, "roundup_power2_divisions:4");
    let block = rig.take(33 * MIB, stream);
    assert_eq!(rig.live(), 40 * MIB);
    rig.give(block);
}

#[test]
fn a_collection_threshold_without_a_memory_fraction_applies_to_the_devices_total() {
    for (threshold, reserved) in [("garbage_collection_threshold:0.5", 500), ("", 600)] {
        let (rig, [stream, _]) = plain(Profile::Cuda, &format!("slack:unlimited,{threshold}"));
        for mib in [100, 200] {
            rig.churn(mib * MIB, stream);
            rig.settle();
        }
        assert_eq!(rig.reserved(), 300 * MIB, "under the threshold nothing goes");
        rig.churn(300 * MIB, stream);
        assert_eq!(rig.mock.peak_reserved_bytes(), reserved * MIB);
    }
}

#[test]
fn an_unsplit_pool_reuses_the_segment_of_a_tiny_block_and_counts_both_as_large() {
    for profile in allocating() {
        let (rig, [stream, _]) = plain(profile, "small_page_size:64KiB");
        let pool = rig.create_pool(PoolOptions::default().unsplit()).unwrap();
        (0..5).for_each(|_| _ = rig.give(rig.take_in(pool, KIB, stream)));
        let stats = rig.stats();
        assert_eq!((rig.reserved(), stats.reserved_bytes.large.current), (2 * MIB, 2 * MIB));
        assert_eq!(stats.allocated_bytes.large.peak, 2 * MIB);
    }
}

#[test]
fn an_unsplit_pool_gives_each_block_a_segment_and_reuses_it_for_about_the_same_size() {
    for profile in allocating() {
        let (rig, [stream, _]) = plain(profile, "");
        let pool = rig.create_pool(PoolOptions::default().unsplit()).unwrap();
        let route = rig.begin_route(pool, None).unwrap();
        let blocks = [KIB, KIB, 3 * MIB, 3 * MIB].map(|bytes| rig.take(bytes, stream));
        assert_eq!((rig.stats().segment.all.current, rig.reserved()), (4, (2 + 2 + 4 + 4) * MIB));
        assert_eq!(rig.stats().inactive_split.all.current, 0);
        let address = rig.churn(64 * MIB, stream);
        assert_eq!(rig.churn(60 * MIB, stream), address);
        assert_eq!(rig.mock.calls(Call::Allocate), 5);
        let half = rig.take(32 * MIB, stream);
        assert_eq!(
            (rig.mock.calls(Call::Allocate), rig.stats().inactive_split.all.current),
            (6, 0)
        );
        rig.give_all(blocks);
        rig.give(half);
        rig.end_route(route).unwrap();
        rig.release_pool(pool).unwrap();
    }
}

#[test]
fn giant_segments_are_kept_apart_once_others_are_pinned_and_until_a_trim() {
    let (rig, [stream, _]) = plain(Profile::Cuda, "");
    rig.churn(300 * MIB, stream);
    let pin = rig.take(20 * MIB, stream);
    rig.churn(300 * MIB, stream);
    let region_of = |bytes| rig.lookup(rig.churn(bytes, stream)).unwrap().region;
    assert_ne!(region_of(200 * MIB), region_of(100 * MIB));

    rig.give(pin);
    rig.trim().unwrap();
    assert_eq!(region_of(200 * MIB), region_of(100 * MIB));
}
