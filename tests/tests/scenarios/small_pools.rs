//! The default settings, under which a pool starts on small pages and later outgrows them.

use crate::rig::*;

#[test]
fn a_small_job_holds_little_more_than_it_uses() {
    for profile in releasing() {
        let rig = Rig::by_default(mock(profile).build());
        let [stream] = rig.streams();
        let blocks = [KIB, 3 * MIB, 17 * MIB].map(|bytes| rig.take(bytes, stream));
        assert_eq!(rig.reserved(), 22 * MIB);
        rig.give_all(blocks);
    }
}

#[test]
fn a_full_device_with_every_other_block_freed_still_serves_a_third_of_itself() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).total_bytes(3 * GIB).build());
        let [stream] = rig.streams();
        let kept = rig.give_every_other(rig.take_many(48, 64 * MIB, stream));
        rig.churn(GIB, stream);
        rig.give_all(kept);
    }
}

#[test]
fn a_pool_that_outgrows_its_small_pages_can_still_use_the_whole_device() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).build());
        let [stream] = rig.streams();
        let kept = rig.take(2 * MIB, stream);
        rig.churn(400 * MIB, stream);
        rig.churn(GIB - PAGE, stream);
        rig.give(kept);
    }
}

#[test]
fn freeing_60_percent_of_a_small_device_makes_room_for_70() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).total_bytes(800 * MIB).build());
        let ([stream], pool) = (rig.streams(), rig.pool());
        for mib in [480, 560] {
            rig.give(rig.take_in(pool, mib * MIB, stream));
        }
    }
}

#[test]
fn prewarmed_memory_is_served_from_the_cache_across_the_change_of_page_size() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).build());
        let [stream] = rig.streams();
        for mib in [256, 768] {
            rig.prewarm(mib * MIB).unwrap();
            let request = Request::new(mib * MIB / 4, stream).waiting(Wait::CachedOnly);
            let blocks = [(); 4].map(|()| rig.allocate_with(request).unwrap());
            blocks.into_iter().for_each(|block| rig.free(block).unwrap());
        }
    }
}
