//! The default settings, under which blocks that would strand large pages go on small ones.

use crate::rig::*;

fn rig(settings: &str) -> Rig {
    Rig::on(mock(Profile::Cuda).lag(Lag::Idle).total_bytes(8 * GIB).build(), settings)
}

/// Keeps every other one of 2,000 MiB of medium blocks, and returns what a trim then leaves.
fn left_by_thinning(rig: &Rig, stream: StreamId) -> u64 {
    let kept = rig.give_every_other(rig.take_many(200, 10 * MIB, stream));
    rig.trim().unwrap();
    let left = rig.reserved();
    rig.give_all(kept);
    left
}

#[test]
fn a_job_that_grows_by_medium_blocks_alone_moves_to_small_pages() {
    let rig = rig("");
    let [stream] = rig.streams();
    assert!((1000 * MIB..1250 * MIB).contains(&left_by_thinning(&rig, stream)));
}

#[test]
fn pages_that_were_named_keep_their_size() {
    for settings in ["large_page_size:16MiB", "small_page_size:2MiB", "adaptive_pages:False"] {
        let rig = rig(settings);
        let [stream] = rig.streams();
        assert!(left_by_thinning(&rig, stream) > 1800 * MIB, "{settings}");
    }
}

#[test]
fn a_trim_forgets_that_pages_stranded() {
    let rig = rig("");
    let [stream] = rig.streams();
    left_by_thinning(&rig, stream);
    rig.trim().unwrap();
    let block = rig.take(10 * MIB, stream);
    assert_eq!(rig.reserved(), 16 * MIB);
    rig.give(block);
}

#[test]
fn a_pool_that_a_trim_has_emptied_starts_on_small_pages_again() {
    let rig = Rig::by_default(mock(Profile::Cuda).total_bytes(4 * GIB).build());
    let [stream] = rig.streams();
    rig.churn(2 * GIB, stream);
    rig.churn(3 * MIB, stream);
    rig.trim().unwrap();
    rig.churn(3 * MIB, stream);
    assert_eq!(rig.reserved(), 4 * MIB);
}

#[test]
fn tiny_blocks_do_not_keep_the_pages_of_small_ones() {
    let rig = rig("");
    let [stream] = rig.streams();
    let pairs = (0..500).map(|_| (rig.take(512, stream), rig.take(MIB, stream)));
    let (tiny, small): (Vec<_>, Vec<_>) = pairs.unzip();
    rig.give_all(small);
    rig.trim().unwrap();
    assert!(rig.reserved() <= 24 * MIB, "{}", rig.reserved());
    rig.give_all(tiny);
}

#[test]
fn on_fixed_pages_blocks_under_half_a_page_are_still_kept_apart() {
    let rig = rig("adaptive_pages:False");
    let [stream] = rig.streams();
    let pairs = (0..100).map(|_| (rig.take(2 * MIB, stream), rig.take(30 * MIB, stream)));
    let (medium, large): (Vec<_>, Vec<_>) = pairs.unzip();
    rig.give_all(large);
    rig.trim().unwrap();
    assert!(rig.reserved() <= 400 * MIB, "{}", rig.reserved());
    rig.give_all(medium);
}

fn large_rig(lag: Lag, settings: &str) -> Rig {
    Rig::on(mock(Profile::Cuda).lag(lag).total_bytes(80 * GIB).build(), settings)
}

#[test]
fn a_giant_block_goes_on_giant_pages_unless_pages_were_named() {
    for (settings, page) in [("", 64 * MIB), ("large_page_size:16MiB", 16 * MIB)] {
        let rig = large_rig(Lag::Idle, settings);
        let [stream] = rig.streams();
        rig.churn(30 * GIB, stream);
        assert_eq!(rig.device().calls(Call::CreatePage), 30 * GIB / page, "{settings}");
    }
}

#[test]
fn a_block_that_fills_the_device_goes_on_pages_twice_that_size() {
    let mut capacity = roomy();
    capacity.largest_bytes = 128 * GIB;
    let rig = Rig::with(mock(Profile::Cuda).total_bytes(80 * GIB).build(), "", capacity);
    let [stream] = rig.streams();
    rig.churn(70 * GIB, stream);
    assert_eq!(rig.device().calls(Call::CreatePage), 70 * GIB / (128 * MIB));
}

#[test]
fn giant_pages_do_not_round_a_request_past_the_limit() {
    let rig = large_rig(Lag::Idle, "limit:20496MiB");
    let [stream] = rig.streams();
    rig.churn(20496 * MIB, stream);
    assert_eq!(rig.reserved(), 20496 * MIB);
}

#[test]
fn huge_blocks_of_a_growing_pool_wake_in_giant_pages_whatever_the_rest_of_the_job() {
    for (settings, size, page) in [
        ("", GIB, 64 * MIB),
        ("", 4 * GIB, 256 * MIB),
        ("large_page_size:16MiB", 4 * GIB, 16 * MIB),
    ] {
        let rig = large_rig(Lag::Idle, settings);
        let ([stream], pool) = (rig.streams(), rig.pool());
        let weights = rig.take_many(200, 128 * MIB, stream);
        let cache = [(); 4].map(|()| rig.take_in(pool, size, stream));
        rig.pause(pool, Contents::Discard).unwrap();
        let before = rig.device().calls(Call::CreatePage);
        rig.resume(pool).unwrap();
        assert_eq!(rig.device().calls(Call::CreatePage) - before, 4 * size / page, "{settings}");
        cache.into_iter().for_each(|it| rig.free(it.block).unwrap());
        rig.give_all(weights);
    }
}

#[test]
fn huge_blocks_that_load_through_temporaries_stay_off_giant_pages() {
    let rig = large_rig(Lag::Idle, "");
    let ([stream], pool) = (rig.streams(), rig.pool());
    let others = rig.take_many(200, 128 * MIB, stream);
    rig.give(rig.take_in(pool, 600 * MIB, stream));
    let huge = rig.take_in(pool, 2 * GIB + 16 * MIB, stream);
    assert_eq!(rig.pool_stats(pool).unwrap().reserved_bytes, 2 * GIB + 16 * MIB);
    rig.give_all(others.into_iter().chain([huge]));
}

#[test]
fn many_blocks_take_a_job_off_giant_pages() {
    let rig = large_rig(Lag::Idle, "");
    let [stream] = rig.streams();
    let (giant, others) = (rig.take(16 * GIB, stream), rig.take_many(200, 100 * MIB, stream));
    let kept = rig.give_every_other(others);
    rig.trim().unwrap();
    // On giant pages nearly all of the 10,000 MiB that were freed would stay.
    assert!(rig.reserved() <= 16 * GIB + 13_000 * MIB, "{}", rig.reserved() / MIB);
    rig.give_all(kept.into_iter().chain([giant]));
}

#[test]
fn pages_that_queued_work_uses_are_not_given_up_for_giant_ones() {
    let rig = large_rig(Lag::Manual, "");
    let [stream] = rig.streams();
    for size in (10..16).map(|count| count * GIB) {
        rig.churn(size, stream);
    }
    assert!(rig.reserved() <= 15 * GIB + 160 * MIB, "{}", rig.reserved() / MIB);
}
