//! Over a long random job, nothing keeps growing.

use crate::rig::*;

const LIVE: usize = 200;
const PERIODS: usize = 10;

/// The most that a period needed, and its moves.
#[derive(Clone, Copy, Debug, Default)]
struct Period {
    reserved: u64,
    /// From the start of each region to the end of its last mapped range.
    addresses: u64,
    block_slots: u64,
    mappings: u64,
    moves: u64,
}

impl Period {
    fn sample(&mut self, rig: &Rig) {
        let listing = rig.listing();
        let extent = |region: &[BlockInfo]| {
            let last = region.iter().rfind(|info| info.state != BlockState::Unmapped);
            last.map_or(0, |info| info.address.0 + info.size - info.region.0)
        };
        let addresses = listing.chunk_by(|a, b| a.region == b.region).map(extent).sum();
        self.addresses = self.addresses.max(addresses);
        self.block_slots = self.block_slots.max(listing.len() as u64);
        self.mappings = self.mappings.max(rig.mock.books().mappings);
        self.reserved = self.reserved.max(rig.reserved());
    }
}

fn nothing_keeps_growing(operations: usize) {
    let device = mock(Profile::Cuda).total_bytes(16 * GIB).build();
    let capacity = Capacity::for_budget(16 * GIB, 2 * LIVE as u32, 3);
    let rig = Rig::by_default_with(device, capacity);
    let (streams, mut random, mut live) = (rig.streams::<3>(), Random(2024), Vec::new());
    let periods = [(); PERIODS].map(|()| {
        let mut period = Period::default();
        rig.reset_accumulated_stats();
        for step in 0..operations / PERIODS {
            let stream = streams[random.below(3) as usize];
            if live.len() as u64 > random.below(2 * LIVE as u64) {
                let block = live.swap_remove(random.below(live.len() as u64) as usize);
                match random.below(16) {
                    0 => rig.free_on(block, stream).unwrap(),
                    _ => rig.free(block).unwrap(),
                }
            } else {
                live.push(rig.allocate(256 * random.size(20), stream).unwrap());
            }
            if random.below(8) == 0 {
                rig.mock.finish(rig.raw(stream));
            }
            if step % 100 == 0 {
                period.sample(&rig);
            }
        }
        period.moves = rig.stats().page_moves;
        println!("{period:?}");
        period
    });

    // The first period fills the cache. Anything that grew in step with time would more than double.
    let (early, late) = (&periods[1..4], &periods[PERIODS - 3..]);
    type Measure = fn(&Period) -> u64;
    let measures: [Measure; 5] =
        [|p| p.reserved, |p| p.addresses, |p| p.block_slots, |p| p.mappings, |p| p.moves];
    for (nth, measure) in measures.into_iter().enumerate() {
        let [early, late] = [early, late].map(|part| part.iter().map(measure).sum::<u64>());
        assert!(early > 0 && late <= early + early / 4, "measure {nth}: {early}, then {late}");
    }
}

#[test]
fn neither_addresses_nor_tables_nor_moves_keep_growing() {
    nothing_keeps_growing(100_000);
}

#[test]
#[ignore = "ten million operations"]
fn neither_addresses_nor_tables_nor_moves_keep_growing_over_ten_million_operations() {
    nothing_keeps_growing(10_000_000);
}

/// Small blocks, and then a large one: pages of both sizes are idle in turn.
fn step(rig: &Rig, stream: StreamId) {
    let blocks = [(); 32].map(|()| rig.allocate(MIB, stream).unwrap());
    blocks.into_iter().for_each(|block| rig.free(block).unwrap());
    rig.free(rig.allocate(GIB, stream).unwrap()).unwrap();
}

#[test]
fn a_job_settles_beside_a_pool_that_keeps_its_idle_memory() {
    let default = PoolOptions::default;
    let kinds = [Backing::Plain, Backing::Dedicated].map(|backing| default().backing(backing));
    for options in kinds.into_iter().chain([default().pinned()]) {
        for trim in [false, true] {
            let device = mock(Profile::Cuda).lag(Lag::Idle).total_bytes(16 * GIB);
            let rig = Rig::by_default(device.build());
            let ([stream], pool) = (rig.streams(), rig.create_pool(options).unwrap());
            if trim {
                step(&rig, stream);
                rig.trim().unwrap();
            }
            let kept = rig.allocate_with(Request::new(256 * MIB, stream).in_pool(pool));
            rig.free(kept.unwrap()).unwrap();
            (0..3).for_each(|_| step(&rig, stream));
            let calls = || [Call::Map, Call::Unmap].map(|call| rig.device().calls(call));
            let settled = calls();
            (0..3).for_each(|_| step(&rig, stream));
            assert_eq!(calls(), settled, "{options:?}");
        }
    }
}

#[test]
fn a_request_that_fails_gives_later_ones_no_more_slack() {
    let rig = Rig::on(mock(Profile::Cuda).lag(Lag::Idle).total_bytes(4 * GIB).build(), "");
    let [stream] = rig.streams();
    let kept = rig.give_every_other(rig.take_many(16, 64 * MIB, stream));
    assert!(matches!(rig.allocate(4 * GIB - MIB, stream), Err(Error::OutOfMemory(_))));
    let more = rig.give_every_other(rig.take_many(8, 64 * MIB, stream));
    rig.churn(256 * MIB, stream);
    assert_eq!(rig.reserved(), GIB);
    rig.give_all(kept.into_iter().chain(more));
}
