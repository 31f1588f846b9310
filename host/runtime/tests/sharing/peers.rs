//! Other devices of the same process.

use crate::rig::{Party, cuda};
use pagequilt_runtime::config::Backing;
use pagequilt_runtime::hal::{DeviceSet, Transfer};
use pagequilt_runtime::mock::{Call, Fault, Lag};
use pagequilt_runtime::{Contents, Error, Feature, KIB, MIB, PoolOptions, Request};

fn peers() -> [Party; 2] {
    let mut devices = cuda().lag(Lag::Manual).build_peers(2).into_iter();
    [(); 2].map(|()| Party::on(devices.next().unwrap(), "slack:0,small_pages_until:0"))
}

fn open_to_the_peer(owner: &Party) -> Vec<bool> {
    owner.mock.mappings().iter().map(|page| page.access == DeviceSet(0b11)).collect()
}

#[test]
fn a_peer_reaches_present_created_moved_and_resumed_pages() {
    let [a, b] = peers();
    let [first, _kept] = [1, 2].map(|word| a.filled(32 * MIB, word));
    a.grant_peer_access(a.default_pool(), 1).unwrap();
    assert_eq!(open_to_the_peer(&a), [true; 4]);
    a.free(first).unwrap();
    let moved = a.filled(64 * MIB, 3);
    assert_eq!(a.stats().page_moves, 2);
    assert_eq!(b.word_in(moved.range(0, 64 * MIB).unwrap()), 3);
    a.pause(a.default_pool(), Contents::Save).unwrap();
    a.resume(a.default_pool()).unwrap();
    assert_eq!(open_to_the_peer(&a), [true; 6]);
}

#[test]
fn a_paused_pool_can_be_opened_to_a_peer_and_other_pools_stay_closed() {
    let [a, _b] = peers();
    let pool = a.create_pool(PoolOptions::default()).unwrap();
    let _block = a.allocate_with(Request::new(KIB, a.stream).in_pool(pool)).unwrap();
    a.pause(pool, Contents::Discard).unwrap();
    a.grant_peer_access(pool, 1).unwrap();
    a.resume(pool).unwrap();
    let _private = a.filled(KIB, 1);
    assert_eq!(open_to_the_peer(&a), [true, false]);
}

#[test]
fn a_grant_that_fails_half_way_is_undone() {
    for k in 1..=2 {
        let [a, _b] = peers();
        let _blocks = [KIB, 16 * MIB].map(|bytes| a.filled(bytes, 1));
        a.mock.inject(Fault::nth(k).of(Call::GrantAccess));
        assert!(matches!(a.grant_peer_access(a.default_pool(), 1), Err(Error::Driver(_))));
        let _later = a.filled(16 * MIB, 1);
        assert_eq!(open_to_the_peer(&a), [false; 3]);
        a.grant_peer_access(a.default_pool(), 1).unwrap();
        assert_eq!(open_to_the_peer(&a), [true; 3]);
    }
}

#[test]
fn an_unreachable_device_or_a_pool_without_pages_is_refused() {
    let [a, _b] = peers();
    let plain = a.create_pool(PoolOptions::default().backing(Backing::Plain)).unwrap();
    for (pool, ordinal) in [(a.default_pool(), 2), (a.default_pool(), 255), (plain, 1)] {
        let refusal = a.grant_peer_access(pool, ordinal);
        assert_eq!(refusal, Err(Error::Unsupported(Feature::PeerAccess)));
    }
}

#[test]
fn a_block_freed_under_a_peers_queued_write_is_neither_moved_nor_released() {
    let [a, b] = peers();
    a.grant_peer_access(a.default_pool(), 1).unwrap();
    let block = a.filled(32 * MIB, 1);
    let (address, lease) = (block.address(), a.lease(&block).unwrap());
    b.mock.fill(b.handle(), address, 32 * MIB, 2).unwrap();
    a.free(block).unwrap();
    let other = a.filled(64 * MIB, 3);
    assert_eq!((a.trim(), a.stats().page_moves, b.mock.queued(b.handle())), (Ok(0), 0, 1));
    b.synchronize().unwrap();
    a.end_lease(lease).unwrap();
    assert_eq!(a.trim(), Ok(32 * MIB));
    assert_eq!(a.word_in(other.range(0, 64 * MIB).unwrap()), 3);
}

#[test]
fn a_block_that_another_gpus_stream_uses_is_pending_until_that_has_ended() {
    let [own, peer] = peers();
    own.grant_peer_access(own.default_pool(), peer.device().ordinal()).unwrap();
    let (block, reader) =
        (own.filled(MIB, 7), own.register_peer_stream(&peer, peer.stream).unwrap());
    peer.mock.fill(peer.handle(), block.address(), MIB, 9).unwrap();
    own.record_stream(&block, reader).unwrap();
    own.free(block).unwrap();
    own.poll().unwrap();
    own.mock.finish(own.handle());
    own.poll().unwrap();
    assert_eq!(own.stats().pending_bytes, MIB);
    peer.mock.finish_all();
    own.mock.finish_all();
    own.poll().unwrap();
    assert_eq!(own.stats().pending_bytes, 0);
    own.retire_stream(reader).unwrap();
    assert_eq!(own.register_peer_stream(&peer, own.stream), Err(Error::UnknownStream));
}
