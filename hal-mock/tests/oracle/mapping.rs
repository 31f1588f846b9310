use crate::*;
use ViolationKind::*;
use pagequilt::hal::{HostMemory, PlainMemory, Probe, Transfer};

#[test]
fn work_needs_memory_that_is_mapped_and_accessible() {
    let rig @ Rig { gpu, a, .. } = &Rig::idle();
    rig.refuses(gpu.fill(*a, rig.at(0), 1, 0), Unmapped);
    gpu.map(rig.at(0), PAGE, rig.page()).unwrap();
    rig.refuses(gpu.fill(*a, rig.at(0), 1, 0), NoAccess);
    gpu.grant_access(rig.at(0), PAGE, rig.own()).unwrap();
    rig.back(2);
    for bytes in [PAGE + 1, 3 * PAGE, u64::MAX] {
        rig.refuses(gpu.fill(*a, rig.at(0), bytes, 0), Unmapped);
    }
    // The refused fills left no use behind.
    gpu.revoke_access(rig.at(0), PAGE, rig.own()).unwrap();
    rig.refuses(gpu.check(*a, rig.at(0), 1, 0), NoAccess);
}

#[test]
fn work_may_not_leave_its_allocation_or_outlive_it() {
    let rig @ Rig { gpu, a, .. } = &Rig::idle();
    let [first, second] = [(); 2].map(|()| gpu.allocate(512).unwrap());
    assert_eq!(second, past(first, 512));
    rig.refuses(gpu.fill(*a, first, 513, 0), Unmapped);
    rig.refuses(gpu.copy(*a, first, past(first, 9), 10), BadArgument);
    rig.refuses(gpu.free(first, 256), BadArgument);
    gpu.free(first, 512).unwrap();
    rig.refuses(gpu.fill(*a, first, 1, 0), Unmapped);
    rig.refuses(gpu.free(first, 512), BadArgument);
}

#[test]
fn memory_is_given_back_only_after_its_work_was_seen_to_end() {
    for (waited, expected) in [(false, &[InUse][..]), (true, &[])] {
        let rig @ Rig { gpu, a, .. } = &Rig::idle();
        let (page, plain) = (rig.page(), gpu.allocate(64).unwrap());
        let host = gpu.allocate_host(64).unwrap();
        gpu.copy(*a, plain, past(rig.place(0, page), 64), 64).unwrap();
        gpu.save(*a, rig.at(0), host, 0, 64).unwrap();
        if waited {
            gpu.synchronize_stream(*a).unwrap();
        }
        let steps: [&dyn Fn() -> Result<()>; 5] = [
            &|| gpu.revoke_access(rig.at(0), PAGE, rig.own()),
            &|| gpu.unmap(rig.at(0), PAGE),
            &|| gpu.release_page(page),
            &|| gpu.free(plain, 64),
            &|| gpu.free_host(host),
        ];
        for step in steps {
            step().unwrap();
            rig.expect(expected);
        }
    }
}

#[test]
fn work_that_runs_after_its_memory_was_freed_is_reported() {
    let rig = Rig::manual();
    let at = rig.gpu.allocate(64).unwrap();
    rig.gpu.fill(rig.a, at, 64, 1).unwrap();
    rig.gpu.free(at, 64).unwrap();
    rig.expect(&[InUse, Unmapped]);
}

#[test]
fn a_page_moves_under_queued_work_and_its_old_address_goes_after_a_fence() {
    let rig @ Rig { gpu, a, .. } = &Rig::manual();
    let page = rig.page();
    gpu.fill(*a, rig.place(0, page), PAGE, 1).unwrap();
    let fence = gpu.record_fence(*a).unwrap();
    gpu.check(*a, rig.place(1, page), PAGE, 1).unwrap();
    gpu.wait_on_host(fence).unwrap();
    gpu.unmap(rig.at(0), PAGE).unwrap();
    assert_eq!(gpu.queued(*a), 1);
    rig.expect(&[]);
}

#[test]
fn an_address_takes_one_mapping_and_some_devices_map_a_page_once() {
    let rig = Rig::idle();
    rig.refuses(rig.gpu.map(rig.back(0), PAGE, rig.page()), DoubleMap);

    let rig = Rig::new(Profile::NoDoubleMap, Lag::Idle);
    let page = rig.page();
    rig.place(0, page);
    rig.refuses(rig.gpu.map(rig.at(1), PAGE, page), DoubleMap);
    rig.gpu.unmap(rig.at(0), PAGE).unwrap();
    rig.place(1, page);
    rig.expect(&[]);
}

#[test]
fn mappings_are_whole_aligned_and_of_one_size() {
    let rig @ Rig { gpu, .. } = &Rig::idle();
    let large = gpu.create_page(2 * PAGE, PageFlags::empty()).unwrap();
    rig.refuses(gpu.create_page(PAGE + 1, PageFlags::empty()), BadArgument);
    rig.refuses(gpu.reserve(0), BadArgument);
    rig.refuses(gpu.map(rig.at(0), PAGE, large), BadArgument);
    rig.refuses(gpu.map(past(rig.at(0), 4096), 2 * PAGE, large), BadArgument);
    rig.refuses(gpu.map(rig.at(15), 2 * PAGE, large), BadArgument);
    gpu.map(rig.at(0), 2 * PAGE, large).unwrap();
    gpu.map(rig.at(2), 2 * PAGE, large).unwrap();
    rig.refuses(gpu.map(rig.at(4), PAGE, rig.page()), MixedPageSizes);
    for (first, pages) in [(0, 1), (1, 3), (0, 6)] {
        rig.refuses(gpu.grant_access(rig.at(first), pages * PAGE, rig.own()), BadArgument);
    }
    for (first, pages) in [(0, 1), (0, 4), (4, 2)] {
        rig.refuses(gpu.unmap(rig.at(first), pages * PAGE), BadArgument);
    }
    gpu.grant_access(rig.at(0), 4 * PAGE, rig.own()).unwrap();
    rig.refuses(gpu.release_page(large), StillMapped);
    rig.refuses(gpu.unreserve(rig.base, REGION), StillMapped);
    rig.refuses(gpu.unreserve(rig.base, PAGE), BadArgument);
}

#[test]
fn stale_handles_and_other_devices_handles_are_unknown() {
    let (rig, other) = (Rig::idle(), Rig::idle());
    let (page, fence) = (rig.page(), rig.gpu.record_fence(rig.a).unwrap());
    rig.gpu.release_page(page).unwrap();
    rig.gpu.release_fence(fence);
    rig.refuses(rig.gpu.release_page(page), UnknownHandle);
    rig.refuses(rig.gpu.fence_passed(fence), UnknownHandle);
    rig.refuses(rig.gpu.record_fence(other.a), UnknownHandle);
    rig.gpu.release_fence(fence);
    rig.expect(&[UnknownHandle]);
}

#[test]
fn a_peer_uses_a_page_only_while_it_has_access() {
    let mut rigs = MockDevice::builder(Profile::Cuda).build_peers(2).into_iter().map(Rig::on);
    let (owner, peer) = (rigs.next().unwrap(), rigs.next().unwrap());
    assert_eq!(owner.gpu.reachable_peers(), Ok(peer.own()));
    let at = owner.back(0);
    assert!(owner.gpu.grant_access(at, PAGE, DeviceSet::only(2)).is_err());
    peer.refuses(peer.gpu.fill(peer.a, at, PAGE, 1), NoAccess);
    owner.gpu.grant_access(at, PAGE, peer.own()).unwrap();
    peer.gpu.fill(peer.a, at, PAGE, 1).unwrap();
    peer.expect(&[]);
    owner.gpu.synchronize_device().unwrap();
    owner.gpu.revoke_access(at, PAGE, owner.own()).unwrap();
    owner.expect(&[]);
    owner.gpu.revoke_access(at, PAGE, peer.own()).unwrap();
    owner.expect(&[InUse]);
}
