//! What the allocator does, through the HIP HAL, on the releases and cards that need care.

use crate::rocm::Rocm;
use pagequilt::config::{Backing, Exportable};
use pagequilt::hal::{Device, PageFlags};
use pagequilt::{Block, Config, Contents, Error, GIB, MIB, PoolOptions, Request, StreamId};
use pagequilt_runtime::Allocator;

const WORD: u32 = 0x0403_0201;

fn open(rocm: &Rocm, settings: &str) -> (Allocator, StreamId) {
    open_with(rocm, settings.parse().unwrap())
}

fn open_with(rocm: &Rocm, config: Config) -> (Allocator, StreamId) {
    let allocator = Allocator::builder().config(config).build(rocm.open(0)).unwrap();
    let stream = allocator.create_stream().unwrap();
    (allocator, stream)
}

fn fill(allocator: &Allocator, stream: StreamId, block: &Block) {
    let (transfer, stream) = (allocator.device().transfer(), allocator.stream_handle(stream));
    transfer.unwrap().fill(stream.unwrap(), block.address(), block.size(), WORD).unwrap();
}

fn is_filled(allocator: &Allocator, stream: StreamId, block: &Block) -> bool {
    let (probe, stream) = (allocator.device().probe().unwrap(), allocator.stream_handle(stream));
    probe.check(stream.unwrap(), block.address(), block.size(), WORD).unwrap();
    probe.mismatches().unwrap() == 0
}

#[test]
fn no_default_loses_writes_on_gfx1201() {
    let mut on_request = Config::default();
    on_request.backing = Backing::Paged;
    for (config, backing) in [
        (Config::default(), Backing::Plain),
        ("expandable_segments:True".parse().unwrap(), Backing::Plain),
        (on_request, Backing::Paged),
    ] {
        let rocm = Rocm::new("gfx1201");
        let (allocator, stream) = open_with(&rocm, config);
        let block = allocator.allocate(64 * MIB, stream).unwrap();
        fill(&allocator, stream, &block);
        assert_eq!(allocator.config().backing, backing);
        assert_eq!(is_filled(&allocator, stream, &block), backing == Backing::Plain);
    }
}

#[test]
fn a_pause_returns_its_memory_on_7_2_patched_or_not() {
    for release in ["7.2", "7.2-patched", "7.14"] {
        let rocm = Rocm::new(release);
        let (allocator, stream) = open(&rocm, "");
        let pool = allocator.create_pool(PoolOptions::default()).unwrap();
        let block = allocator.allocate_with(Request::new(GIB, stream).in_pool(pool)).unwrap();
        fill(&allocator, stream, &block);
        allocator.pause(pool, Contents::Save).unwrap();
        assert_eq!(allocator.device().free_bytes(), Ok(allocator.device().total_bytes()));
        allocator.resume(pool).unwrap();
        assert!(is_filled(&allocator, stream, &block), "{release}");
        drop(allocator);
        assert_eq!(rocm.faults(), 0, "{release}");
    }
}

#[test]
fn a_pause_on_7_2_that_loses_its_addresses_says_so_and_loses_nothing() {
    let rocm = Rocm::new("7.2");
    let (allocator, stream) = open(&rocm, "");
    let pool = allocator.create_pool(PoolOptions::default()).unwrap();
    let block = allocator.allocate_with(Request::new(GIB, stream).in_pool(pool)).unwrap();
    fill(&allocator, stream, &block);
    rocm.call::<bool, ()>("stand_in_contest_addresses", true);
    assert!(matches!(allocator.pause(pool, Contents::Save), Err(Error::AddressesTaken(_))));
    assert!(matches!(allocator.resume(pool), Err(Error::AddressesTaken(_))));
    rocm.call::<bool, ()>("stand_in_contest_addresses", false);
    allocator.resume(pool).unwrap();
    assert!(is_filled(&allocator, stream, &block));
    drop(allocator);
    assert_eq!(rocm.faults(), 0);
}

/// The unmaps made while each step leaves holes that the next step's larger blocks do not fit.
fn unmaps_while_blocks_grow(release: &str) -> u64 {
    let rocm = Rocm::new(release);
    let (allocator, stream) = open(&rocm, "");
    let (before, mut kept) = (rocm.ask::<u64>("stand_in_unmaps"), Vec::new());
    for step in 1..=12 {
        let take = |_| allocator.allocate(step * 64 * MIB, stream).unwrap();
        let [freed, survivor] = [(); 2].map(take);
        kept.push(survivor);
        allocator.free(freed).unwrap();
        allocator.synchronize().unwrap();
    }
    rocm.ask::<u64>("stand_in_unmaps") - before
}

#[test]
fn far_from_the_limit_7_14_is_never_asked_to_unmap() {
    assert!(unmaps_while_blocks_grow("7.13") > 0);
    assert_eq!(unmaps_while_blocks_grow("7.14"), 0);
}

#[test]
fn pages_are_exportable_on_7_14_only_on_request() {
    for (release, settings, exportable, flags) in [
        ("7.13", "exportable:auto", Exportable::Auto, PageFlags::all()),
        ("7.14", "exportable:auto", Exportable::Auto, PageFlags::RDMA),
        ("7.14", "exportable:True", Exportable::Yes, PageFlags::all()),
    ] {
        let rocm = Rocm::new(release);
        let (allocator, stream) = open(&rocm, settings);
        let at = allocator.allocate(MIB, stream).unwrap().address();
        assert_eq!(rocm.call::<u64, i32>("stand_in_page_flags", at.0), flags.bits().into());
        let leaked = rocm.ask::<u64>("stand_in_leaked_descriptors");
        assert_eq!(leaked > 0, exportable == Exportable::Yes, "{release} {settings}");
        if !flags.contains(PageFlags::EXPORTABLE) {
            assert!(matches!(allocator.export_page_at(at), Err(Error::NotExportable)));
        }
    }
}

#[test]
fn an_integrated_gpu_leaves_room_for_the_host() {
    let rocm = Rocm::new("integrated");
    let (allocator, stream) = open(&rocm, "limit:100%,host_headroom:8GiB");
    let most = allocator.device().total_bytes() - 8 * GIB;
    assert!(matches!(allocator.allocate(most + GIB, stream), Err(Error::OutOfMemory(_))));
    assert_eq!(allocator.stats().limit, most);
}
