//! Sizes, alignments and ranges at their edges.

use crate::rig::*;

#[test]
fn sizes_at_every_edge_are_served_or_refused_at_any_granularity() {
    const LIMIT: u64 = 256 * MIB;
    for profile in allocating() {
        for granularity in [4 * KIB, 64 * KIB, 2 * MIB] {
            for pages in ["", "small_page_size:4KiB,large_page_size:4MiB"] {
                let device = mock(profile).granularity(granularity).build();
                let rig = Rig::on(device, &format!("limit:{LIMIT},{pages}"));
                let [stream] = rig.streams();
                // The limit comes first, since some drivers never give back a small page.
                let edges = [LIMIT, PAGE, 2 * MIB, MIB, granularity, 1];
                for bytes in edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]) {
                    match rig.allocate(bytes, stream) {
                        Ok(block) => {
                            assert!(bytes <= LIMIT);
                            assert_eq!((block.size(), block.address().0 % 512), (bytes, 0));
                            rig.give(rig.fill(block, stream));
                        }
                        refused => assert!(out_of_memory(refused).requested > LIMIT),
                    }
                }
                assert!(rig.stats().reserved_bytes.all.peak <= LIMIT);
            }
        }
    }
}

#[test]
fn sizes_that_would_wrap_are_out_of_memory() {
    for profile in every_profile() {
        let rig = Rig::new(profile, &format!("limit:{}", u64::MAX));
        let [stream] = rig.streams();
        rig.churn(1, stream);
        for bytes in [u64::MAX, u64::MAX - 511, 1 << 63, GIB + 1] {
            assert_eq!(out_of_memory(rig.allocate(bytes, stream)).requested, bytes);
            out_of_memory(rig.allocate_with(Request::new(bytes, stream).aligned(GIB)));
            out_of_memory(rig.prewarm(bytes));
        }
    }
}

#[test]
fn empty_blocks_have_addresses_of_their_own() {
    for profile in every_profile() {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        let blocks = [rig.take(0, stream), rig.take(0, stream)];
        assert_ne!(blocks[0].address(), blocks[1].address());
        assert_eq!(rig.stats().requested_bytes.all.current, 0);
        rig.give_all(blocks);
    }
}

#[test]
fn an_alignment_is_a_power_of_two_up_to_a_gibibyte() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    for alignment in [0, 3, 768, 2 * GIB, u64::MAX] {
        let request = Request::new(1, stream).aligned(alignment);
        rig.refuses(Error::BadAlignment(alignment), || rig.allocate_with(request));
    }
}

#[test]
fn every_alignment_is_met_wherever_the_driver_puts_memory() {
    for (profile, settings) in and_other_backings(every_profile()) {
        let rig = Rig::on(mock(profile).total_bytes(16 * GIB).address_seed(5).build(), settings);
        let [stream] = rig.streams();
        let mut blocks = Vec::new();
        for alignment in (0..=30).step_by(3).map(|shift| 1 << shift) {
            for bytes in [700, 3 * MIB] {
                let block = rig.allocate_with(Request::new(bytes, stream).aligned(alignment));
                blocks.push(rig.fill(block.unwrap(), stream));
                assert_eq!(blocks.last().unwrap().address().0 % alignment, 0);
            }
        }
        rig.give_all(blocks);
    }
}

#[test]
fn ids_of_another_allocator_or_made_up_name_nothing() {
    let (rig, other) = (Rig::new(Profile::Cuda, ""), Rig::new(Profile::Cuda, ""));
    let [own] = rig.streams();
    rig.churn(1, own);
    for bits in [0, 1, u64::MAX, 1 << 32, other.streams::<1>()[0].to_bits(), other.pool().to_bits()]
    {
        let pool = PoolId::from_bits(bits);
        rig.refuses(Error::UnknownStream, || rig.allocate(1, StreamId::from_bits(bits)));
        rig.refuses(Error::UnknownPool, || rig.allocate_with(Request::new(1, own).in_pool(pool)));
        rig.refuses(Error::UnknownRoute, || rig.end_route(RouteId::from_bits(bits)));
        rig.refuses(Error::UnknownCapture, || rig.end_capture(CaptureId::from_bits(bits)));
        rig.refuses(Error::UnknownGrowable, || rig.shrink(GrowableId::from_bits(bits), 0));
    }
}
