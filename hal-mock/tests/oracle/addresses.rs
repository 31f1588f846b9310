use crate::*;
use pagequilt::hal::{PlainMemory, Transfer};

#[test]
fn a_process_has_128_tib_of_addresses_for_all_its_devices() {
    let gpus = MockDevice::builder(Profile::Cuda).build_peers(2);
    let bases = [0, 1].map(|index| gpus[index].reserve(1 << 46).unwrap());
    assert_eq!(error_of(gpus[0].reserve(PAGE)), Some(ErrorKind::OutOfMemory));
    assert_eq!(error_of(gpus[0].allocate(1)), Some(ErrorKind::OutOfMemory));
    assert_eq!(gpus[0].reserved_bytes(), 0);
    gpus[1].unreserve(bases[1], 1 << 46).unwrap();
    gpus[0].reserve(1 << 46).unwrap();
}

#[test]
fn each_rank_has_an_address_space_of_its_own() {
    for rank in MockDevice::builder(Profile::Cuda).address_space(REGION).build_ranks(2) {
        rank.reserve(REGION).unwrap();
        assert_eq!(error_of(rank.reserve(PAGE)), Some(ErrorKind::OutOfMemory));
    }
}

#[test]
fn a_rival_can_win_the_race_for_freed_addresses() {
    let Rig { gpu, base, .. } = Rig::idle();
    gpu.contest_addresses();
    gpu.unreserve(base, REGION).unwrap();
    assert_eq!(error_of(gpu.reserve_at(base, REGION)), Some(ErrorKind::OutOfMemory));
    gpu.return_addresses();
    assert_eq!(gpu.reserve_at(base, REGION), Ok(()));
    assert_eq!(gpu.violations(), []);
}

#[test]
fn a_peer_uses_plain_memory_only_once_it_is_opened() {
    let gpus = MockDevice::builder(Profile::Cuda).build_peers(2);
    let (at, peer) = (gpus[0].allocate(PAGE).unwrap(), Rig::on(gpus[1].clone()));
    assert_eq!([0, 1].map(|index| gpus[index].owns(past(at, PAGE - 1))), [true, false]);
    peer.refuses(peer.gpu.fill(peer.a, at, PAGE, 1), ViolationKind::NoAccess);
    gpus[0].open_plain_memory_to(peer.own());
    assert_eq!(peer.gpu.fill(peer.a, at, PAGE, 1), Ok(()));
}
