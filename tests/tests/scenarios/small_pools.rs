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
