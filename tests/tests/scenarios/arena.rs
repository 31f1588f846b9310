//! A fixed arena, on a device with no allocator.

use crate::rig::*;
use pagequilt::platform::{Borrowed, Local};

fn arena(bytes: u64, live_blocks: u32, streams: u32) -> Rig {
    let device = mock(Profile::Arena).total_bytes(bytes).build();
    Rig::with(device, "quantum:16", Capacity::for_arena(bytes, live_blocks, streams))
}

#[test]
fn with_a_quantum_of_16_every_byte_of_the_arena_can_be_handed_out() {
    let rig = arena(4 * KIB, 256, 1);
    let [stream] = rig.streams();
    let blocks = rig.take_many(256, 9, stream);
    let (base, _) = rig.mock.arena().unwrap();
    assert!(blocks.iter().zip(0..).all(|(block, nth)| block.address().0 == base.0 + 16 * nth));
    assert_eq!(out_of_memory(rig.allocate(1, stream)).live, 4 * KIB);
    rig.give_all(blocks);
    assert_eq!(rig.churn(4 * KIB, stream), base);
}

#[test]
fn a_minimal_configuration_needs_under_16_kib_with_the_allocator_itself() {
    const CAPACITY: Capacity = Capacity::for_arena(MIB, 32, 1);
    let (device, mut config) = (mock(Profile::Arena).total_bytes(MIB).build(), Config::default());
    let (base, bytes) = device.arena().unwrap();
    config.backing = Backing::Arena { base, bytes };
    let mut tables = [0; CAPACITY.metadata_bytes()];
    let mut allocator =
        Allocator::new(Local::new(&device), &config, &CAPACITY, Borrowed(&mut tables)).unwrap();
    let stream = allocator.create_stream().unwrap();
    (0..32).for_each(|_| drop(allocator.allocate_mut(MIB / 32, stream).unwrap()));
    let needed = CAPACITY.metadata_bytes() + size_of_val(&allocator);
    assert!(needed < 16 * 1024, "{needed} bytes");
}

#[test]
fn pieces_that_several_streams_freed_come_together_again() {
    let rig = arena(4 * KIB, 8, 3);
    let [a, b, c] = rig.streams();
    rig.give_all([a, b, a, b].map(|stream| rig.take(KIB, stream)));
    rig.churn(4 * KIB, c);
    assert_eq!(rig.stats().host_waits, 0);
}

#[test]
fn trimming_leaves_the_arena_in_place() {
    let rig = arena(MIB, 8, 1);
    let [stream] = rig.streams();
    rig.churn(MIB, stream);
    assert_eq!(rig.trim(), Ok(0));
    rig.churn(MIB, stream);
}

#[test]
fn tables_sized_for_an_arena_never_fill_within_their_live_blocks() {
    let rig = arena(MIB, 32, 1);
    let ([stream], mut random, mut live) = (rig.streams(), Random(3), Vec::new());
    for _ in 0..3000 {
        if live.len() == 32 {
            rig.give(live.swap_remove(random.below(32) as usize));
        }
        live.push(rig.take(random.size(13), stream));
    }
    rig.give_all(live);
    rig.churn(MIB, stream);
}

#[test]
fn an_arena_with_odd_ends_is_used_only_within_them() {
    let rig = Rig::new(Profile::Cuda, "quantum:16");
    let [stream] = rig.streams();
    let outer = rig.allocate(KIB, stream).unwrap();
    let base = Address(outer.address().0 + 1);
    let pool = rig.create_pool(PoolOptions::default().backing(Backing::Arena { base, bytes: 100 }));
    let request = |bytes| Request::new(bytes, stream).in_pool(pool.clone().unwrap());
    out_of_memory(rig.allocate_with(request(81)));
    assert_eq!(rig.allocate_with(request(80)).unwrap().address().0, base.0 + 15);
}

#[test]
fn an_arena_that_wraps_or_a_device_with_no_memory_to_give_is_refused() {
    let device = mock(Profile::Arena).build();
    let mut config = Config::default();
    let build = |config: &Config| Allocator::new(host(&device), config, &roomy(), Vectors).err();
    assert_eq!(build(&config), Some(Error::Unsupported(Feature::PlainMemory)));
    config.backing = Backing::Arena { base: Address(u64::MAX - KIB), bytes: 2 * KIB };
    assert!(matches!(build(&config), Some(Error::OutOfBounds { .. })));
}
