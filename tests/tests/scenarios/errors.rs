//! What running out of memory says.

use crate::rig::*;

fn advice(report: &OutOfMemory) -> String {
    report.to_string().rsplit(". ").next().unwrap().to_owned()
}

#[test]
fn the_report_says_where_the_memory_is_by_state_pool_and_tag() {
    for profile in paged() {
        let rig = Rig::new(profile, "limit:256MiB");
        let ([stream], pool) = (rig.streams(), rig.pool());
        let slow = rig.stream_with(StreamOptions::default().never_waited_for());
        let tagged = |mib, name| Request::new(mib * MIB, stream).tagged(Tag::new(name));
        let _weights = rig.allocate_with(tagged(128, "weights")).unwrap();
        let _cache = rig.allocate_with(tagged(20, "kv-cache").in_pool(pool)).unwrap();
        let shared = rig.take(64 * MIB, stream);
        rig.read_on(&shared, slow);
        rig.give(shared);

        let report = out_of_memory(rig.allocate(60 * MIB, stream));
        let OutOfMemory { requested, limit, reserved, live, pending, stranded, .. } = report;
        let expected = [60, 256, 224, 148, 64, 12].map(|mib| mib * MIB);
        assert_eq!([requested, limit, reserved, live, pending, stranded], expected);
        assert_eq!(report.pools(), [(rig.default_pool(), 192 * MIB), (pool, 32 * MIB)]);
        let tags = [(Tag::new("weights"), 128 * MIB), (Tag::new("kv-cache"), 20 * MIB)];
        assert_eq!(report.tags(), tags);
        assert!(report.to_string().contains("20.00 MiB is tagged kv-cache"), "{report}");
        assert!(advice(&report).contains("pending"), "{report}");
    }
}

#[test]
fn the_advice_is_only_what_would_help() {
    type Prepare = fn(&Rig, StreamId);
    let cases: [(u64, Prepare, &str); 5] = [
        (129, |_, _| (), "request alone"),
        (64, |rig, stream| drop(rig.take(100 * MIB, stream)), "Live blocks"),
        (64, |rig, _| _ = rig.mock.take_memory(u64::MAX), "other users"),
        (
            32,
            |rig, stream| drop(rig.give_every_other(rig.take_many(16, PAGE / 2, stream))),
            "stranded",
        ),
        (
            64,
            |rig, stream| {
                let (graph, _) = rig.capture(rig.pool(), stream, || rig.churn(128 * MIB, stream));
                rig.mock.release_graph(graph).unwrap();
            },
            "graph pools",
        ),
    ];
    for (mib, prepare, expected) in cases {
        let rig = Rig::new(Profile::Cuda, "limit:128MiB");
        let [stream] = rig.streams();
        prepare(&rig, stream);
        let report = out_of_memory(rig.allocate(mib * MIB, stream));
        assert!(advice(&report).contains(expected), "{report}");
    }
}

#[test]
fn a_pool_of_segments_is_not_told_about_its_pages() {
    let rig = Rig::new(Profile::Cuda, "limit:120MiB,expandable_segments:False");
    let [stream] = rig.streams();
    let _kept = rig.give_every_other(rig.take_many(24, 5 * MIB, stream));
    let report = out_of_memory(rig.allocate(32 * MIB, stream));
    assert!(report.to_string().contains("60.00 MiB stranded in part-used segments"), "{report}");
    assert!(advice(&report).contains("expandable_segments:True"), "{report}");
}

#[test]
fn a_limit_under_one_page_is_not_blamed_on_live_blocks() {
    for profile in paged() {
        let rig = Rig::new(profile, "limit:1MiB");
        let [stream] = rig.streams();
        let text = rig.allocate(4 * KIB, stream).unwrap_err().to_string();
        assert!(
            text.ends_with("whole pages or segments, and the limit has no room for them"),
            "{text}"
        );
    }
}

#[test]
fn a_setting_is_named_only_where_it_would_help() {
    let thinned = |settings: &str, bytes| {
        let rig = Rig::new(Profile::Cuda, &format!("limit:64MiB,{settings}"));
        let [stream] = rig.streams();
        let _kept = rig.give_every_other(rig.take_many((64 * MIB / bytes) as usize, bytes, stream));
        advice(&out_of_memory(rig.allocate(24 * MIB, stream))).to_owned()
    };
    assert!(thinned("", 8 * MIB).contains("smaller pages"));
    for settings in ["", "large_page_size:2MiB", "expandable_segments:False"] {
        assert!(thinned(settings, MIB).ends_with("between live blocks: free some of them"));
    }
}

#[test]
fn guard_mode_a_capture_and_a_pools_limit_are_named_as_causes() {
    let rig = Rig::new(Profile::Cuda, "limit:8MiB,guard:True");
    let [stream] = rig.streams();
    let _kept = rig.take_many(4, KIB, stream);
    assert!(advice(&out_of_memory(rig.allocate(KIB, stream))).starts_with("Guard mode"));

    let rig = Rig::new(Profile::Cuda, "expandable_segments:False");
    let ([stream], pool) = (rig.streams(), rig.pool());
    rig.churn(768 * MIB, stream);
    let capture = rig.scoped_capture(pool).unwrap();
    let report = out_of_memory(rig.allocate_with(Request::new(512 * MIB, stream).in_pool(pool)));
    assert!(advice(&report).contains("graph capture"), "{report}");
    drop(capture);

    let pool = rig.create_pool(PoolOptions::default().limit(64 * MIB)).unwrap();
    let _kept = rig.take_in(pool, 48 * MIB, stream);
    let report = out_of_memory(rig.allocate_with(Request::new(32 * MIB, stream).in_pool(pool)));
    assert!(advice(&report).contains("pool's own limit"), "{report}");
}

#[test]
fn other_pools_are_not_blamed_for_a_pools_own_limit_or_backing() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let (graph, _) = rig.capture(rig.pool(), stream, || rig.churn(4 * PAGE, stream));
    let tight = rig.create_pool(PoolOptions::default().limit(3 * MIB)).unwrap();
    let report = out_of_memory(rig.allocate_with(Request::new(5 * MIB / 2, stream).in_pool(tight)));
    assert!(!advice(&report).contains("graph"), "{report}");

    let plain = PoolOptions::default().backing(Backing::Plain).limit(64 * MIB);
    let plain = rig.create_pool(plain).unwrap();
    rig.give(rig.take_in(plain, 64 * MIB, stream));
    let _kept = rig.give_every_other((0..8).map(|_| rig.take_in(plain, 8 * MIB, stream)).collect());
    let report = out_of_memory(rig.allocate_with(Request::new(24 * MIB, stream).in_pool(plain)));
    assert!(advice(&report).ends_with("between live blocks: free some of them"), "{report}");
    rig.mock.release_graph(graph).unwrap();
}
