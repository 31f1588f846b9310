//! Guard mode.

use crate::rig::*;

/// Whether a kernel that reads one byte there would fault.
fn faults(rig: &Rig, stream: StreamId, at: Address) -> bool {
    let read = rig.mock.read(rig.raw(stream), at, &mut [0]);
    let violations = rig.mock.take_violations();
    assert!(violations.iter().all(|violation| violation.kind == ViolationKind::Unmapped));
    read.is_err()
}

#[test]
fn reading_past_a_block_or_after_its_free_faults_only_in_guard_mode() {
    for profile in paged() {
        for (settings, guarded) in [("guard:True", true), ("", false)] {
            for bytes in [512, 3 * MIB] {
                let rig = Rig::new(profile, settings);
                let [stream] = rig.streams();
                let (block, neighbour) = (rig.take(bytes, stream), rig.take(bytes, stream));
                assert!(!faults(&rig, stream, Address(block.address().0 + bytes - 1)));
                assert_eq!(faults(&rig, stream, Address(block.address().0 + bytes)), guarded);
                assert_eq!(faults(&rig, stream, rig.give(block)), guarded);
                rig.give(neighbour);
            }
        }
    }
}

#[test]
fn a_freed_address_is_not_handed_out_again_for_a_while() {
    let rig = Rig::new(Profile::Cuda, "guard:True");
    let [stream] = rig.streams();
    let first = rig.churn(KIB, stream);
    assert!((0..200).all(|_| rig.churn(KIB, stream) != first));
    assert!(faults(&rig, stream, first));
    assert_eq!(rig.mock.reserved_bytes(), 0);
}

#[test]
fn addresses_in_quarantine_do_not_fill_a_small_table_of_regions() {
    let device = mock(Profile::Cuda).build();
    let rig = Rig::with(device, "guard:True", Capacity::for_budget(GIB, 4, 1));
    let [stream] = rig.streams();
    (0..100).for_each(|_| _ = rig.churn(KIB, stream));
    assert_eq!(rig.stats().allocation.all.freed, 100);
}

#[test]
fn a_write_to_the_unused_bytes_around_a_block_is_reported_at_its_free() {
    for profile in paged() {
        for offset in [-4096, -1, 1000, 1023] {
            let rig = Rig::new(profile, "guard:True");
            let [stream] = rig.streams();
            let block = rig.take(1000, stream);
            let at = Address(block.address().0.wrapping_add_signed(offset));
            rig.mock.fill(rig.raw(stream), at, 1, 0).unwrap();
            let overrun = Error::Overrun { block: block.address(), at };
            assert_eq!(rig.free(block.block), Err(overrun));
            assert_eq!(rig.live(), 0);
            rig.churn(1000, stream);
        }
    }
}

#[test]
fn looking_up_a_faulting_address_names_the_block_beside_it_even_after_its_free() {
    let rig = Rig::new(Profile::Cuda, "guard:True");
    let ([stream], tag) = (rig.streams(), Tag::new("logits"));
    let block = rig.allocate_with(Request::new(KIB, stream).tagged(tag)).unwrap();
    let (address, neighbour) = (block.address(), rig.take(KIB, stream));
    let culprit = || {
        let info = rig.lookup(Address(address.0 + KIB + 100)).unwrap();
        assert_eq!((info.address, info.requested, info.tag), (address, KIB, tag));
        info.state
    };
    assert_eq!(culprit(), BlockState::Live);
    rig.free(block).unwrap();
    assert_eq!(culprit(), BlockState::Unmapped);
    rig.give(neighbour);
}

#[test]
fn a_guarded_block_is_unmapped_only_after_its_use_on_another_stream() {
    for profile in paged() {
        let rig = Rig::new(profile, "guard:True");
        let [a, b] = rig.streams();
        let block = rig.take(KIB, a);
        rig.read_on(&block, b);
        rig.give(block);
        assert_eq!((rig.mock.queued(rig.raw(b)), rig.mock.books().mappings), (0, 0));
    }
}

#[test]
fn guard_mode_needs_virtual_memory() {
    let (device, config) = (mock(Profile::NoVirtualMemory).build(), "guard:True".parse().unwrap());
    let refused = Allocator::new(host(&device), &config, &roomy(), Vectors).err();
    assert_eq!(refused, Some(Error::Unsupported(Feature::VirtualMemory)));
}
