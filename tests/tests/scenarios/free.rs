//! Freeing, by handle and by address.

use crate::rig::*;

#[test]
fn each_wrong_free_is_a_distinct_error_that_changes_nothing() {
    for profile in every_profile() {
        let (rig, other) = (Rig::new(profile, ""), Rig::new(profile, ""));
        let ([stream], [their_stream]) = (rig.streams(), other.streams());
        let (kept, freed) = (rig.take(4 * KIB, stream), rig.take(4 * KIB, stream));
        let (at, start) = (freed.address(), kept.address());
        rig.free_address(at).unwrap();

        rig.refuses(Error::AlreadyFree(at), || rig.free_address(at));
        rig.refuses(Error::StaleHandle(at), || rig.free(freed.block));
        let address = Address(start.0 + 512);
        rig.refuses(Error::InteriorAddress { address, block: start }, || rig.free_address(address));
        for nowhere in [Address(0), Address(u64::MAX)] {
            rig.refuses(Error::UnknownAddress(nowhere), || rig.free_address(nowhere));
        }
        let theirs = other.allocate(4 * KIB, their_stream).unwrap();
        let their_address = theirs.address();
        rig.refuses(Error::ForeignBlock(their_address), || rig.free(theirs));
        other.free_address(their_address).unwrap();
        rig.give(kept);
    }
}

#[test]
fn a_stale_handle_cannot_free_the_block_that_took_its_address() {
    for profile in every_profile() {
        let rig = Rig::new(profile, "");
        let [a, b] = rig.streams();
        let old = rig.allocate(MIB, a).unwrap();
        let at = old.address();
        rig.free(rig.block_at(at).unwrap()).unwrap();
        let new = rig.take(MIB, a);
        assert_eq!(new.address(), at);
        rig.refuses(Error::StaleHandle(at), || rig.record_stream(&old, b));
        rig.refuses(Error::StaleHandle(at), || rig.free(old));
        rig.give(new);
    }
}

#[test]
fn a_sealed_block_is_freed_only_by_its_handle() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    // A miss, and then a hit.
    for _ in 0..2 {
        let block = rig.allocate_with(Request::new(MIB, stream).sealed()).unwrap();
        let at = block.address();
        rig.refuses(Error::Sealed(at), || rig.free_address(at));
        rig.refuses(Error::Sealed(at), || rig.block_at(at));
        rig.free(block).unwrap();
    }
    rig.free_address(rig.take(MIB, stream).address()).unwrap();
}

#[test]
fn a_pending_block_is_already_free() {
    let rig = Rig::new(Profile::Cuda, "");
    let [a, b] = rig.streams();
    let block = rig.take(MIB, a);
    rig.read_on(&block, b);
    let at = rig.give(block);
    rig.refuses(Error::AlreadyFree(at), || rig.free_address(at));
}

#[test]
fn freeing_makes_no_driver_call() {
    for profile in every_profile() {
        let rig = Rig::new(profile, "");
        let [a, b] = rig.streams();
        let (shared, alone) = (rig.take(MIB, a), rig.take(40 * MIB, a));
        rig.read_on(&shared, b);
        rig.mock.reset_calls();
        rig.free(shared.block).unwrap();
        rig.free_address(alone.address()).unwrap();
        assert_eq!((rig.mock.total_calls(), rig.live()), (0, 0));
    }
}

#[test]
fn blocks_freed_in_any_order_merge_into_the_whole_device() {
    for profile in paged().chain([Profile::Arena]) {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        let mut random = Random(1);
        let mut blocks: Vec<_> =
            (0..200).map(|_| rig.take(2 * MIB + random.size(21), stream)).collect();
        while !blocks.is_empty() {
            let block = blocks.swap_remove(random.below(blocks.len() as u64) as usize);
            rig.verify(&block);
            rig.free_address(block.address()).unwrap();
        }
        rig.churn(GIB, stream);
    }
}

#[test]
fn dropping_the_allocator_waits_for_queued_work_and_returns_live_blocks_too() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        for backing in [Backing::Auto, Backing::Plain, Backing::Ordered, Backing::Custom(1)] {
            let pool = rig.create_pool(PoolOptions::default().backing(backing)).unwrap();
            rig.verify(&rig.take_in(pool, 20 * MIB, stream));
        }
        let device = rig.mock.clone();
        drop(rig);
        assert_eq!(device.books().page_bytes, 0);
    }
}
