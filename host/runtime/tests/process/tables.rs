//! How much the tables hold, what they cost, and the advice when they do not suffice.

use crate::{alone, open};
use pagequilt_runtime::{Allocator, Builder, DeviceChoice, Error, KIB, MIB, PoolOptions, Request};
use pagequilt_runtime::{OpenError, TableName};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn status_field(name: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * KIB
}

#[test]
fn the_default_tables_hold_twelve_thousand_graphs_with_a_pool_each() {
    // A 400th of the graphs in a 400th of each table, since all of them would take minutes.
    let mut capacity = Builder::default_capacity();
    for slots in [
        &mut capacity.blocks,
        &mut capacity.mappings,
        &mut capacity.regions,
        &mut capacity.free_lists,
        &mut capacity.pools,
    ] {
        *slots /= 400;
    }
    let builder = Allocator::builder().config("small_pages_until:0".parse().unwrap());
    let allocator = builder.capacity(capacity).open(DeviceChoice::Mock).unwrap();
    let stream = allocator.create_stream().unwrap();
    for _ in 0..30 {
        let pool = allocator.create_pool(PoolOptions::default()).unwrap();
        let capture = allocator.scoped_capture(pool).unwrap();
        for bytes in [KIB, 2 * MIB] {
            let _kept = allocator.allocate_with(Request::new(bytes, stream).in_pool(pool)).unwrap();
        }
        capture.finish().unwrap();
    }
    assert_eq!(allocator.stats().allocation.all.current, 60);
}

#[test]
fn tables_take_no_memory_until_they_are_used() {
    alone(&[], || {
        let before = status_field("RssAnon:");
        let (allocator, stream, _) = open("");
        allocator.free(allocator.allocate(MIB, stream).unwrap()).unwrap();
        let whole = Builder::default_capacity().metadata_bytes() as u64;
        // The system may back each table's first byte with a huge page.
        assert!(status_field("RssAnon:") - before < whole / 20);
    });
}

#[test]
fn a_setting_overrides_the_programs_own_capacity() {
    let mut capacity = Builder::default_capacity();
    capacity.streams = 1;
    let builder = Allocator::builder().capacity(capacity);
    let builder = builder.config("capacity_streams:2".parse().unwrap());
    let allocator = builder.open(DeviceChoice::Mock).unwrap();
    let created = [(); 3].map(|()| allocator.create_stream().map(drop));
    assert_eq!(created, [Ok(()), Ok(()), Err(Error::TableFull(TableName::Streams))]);
}

fn follow_the_advice_under(limit: Resource, command: &str) {
    alone(&[], || {
        setrlimit(limit, Rlimit { current: Some(1_000_000 * KIB), ..getrlimit(limit) }).unwrap();
        let error = Allocator::open(DeviceChoice::Mock).unwrap_err();
        let message = error.to_string();
        assert!(matches!(error, OpenError::ProcessLimit { .. }) && message.contains(command));
        let (allocator, stream, _) = open(message.rsplit(' ').next().unwrap());
        assert_eq!(allocator.allocate(MIB, stream).unwrap().size(), MIB);
    });
}

#[test]
fn a_limit_on_addresses_is_named_with_settings_that_fit() {
    follow_the_advice_under(Resource::As, "ulimit -v");
}

#[test]
fn a_limit_on_data_is_named_with_settings_that_fit() {
    follow_the_advice_under(Resource::Data, "ulimit -d");
}
