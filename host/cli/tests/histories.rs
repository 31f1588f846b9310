//! What `replay` and `compare` make of a snapshot's history, and say of what it lacks.

mod common;

use common::{MIB, number, replay, run, scratch, store};
use pagequilt_files::Snapshot;
use pagequilt_files::snapshot::{Action, Block, Entry, Segment, State};

const GIB: u64 = 1024 * MIB;

fn entry(action: Action, address: u64, bytes: u64) -> Entry {
    Entry::new(action, address, bytes, 0)
}

fn segment(address: u64, bytes: u64, state: State) -> Segment {
    let mut segment = Segment::default();
    (segment.address, segment.bytes) = (address, bytes);
    segment.blocks.push(Block::new(address, bytes, bytes, state));
    segment
}

fn stored(segments: Vec<Segment>, histories: Vec<Vec<Entry>>) -> String {
    let mut snapshot = Snapshot::default();
    (snapshot.segments, snapshot.histories) = (segments, histories);
    store(&snapshot)
}

/// What each command prints, and the page that each writes.
fn all_that_people_see(path: &str) -> Vec<String> {
    let report = scratch("page.html");
    let seen = [&["compare", path][..], &["replay", path, "--device", "mock"]].map(|command| {
        let ran = run(&[command, &["--report", &report]].concat());
        assert_eq!(ran.code, 0, "{}", ran.err);
        [ran.out, std::fs::read_to_string(&report).unwrap()]
    });
    seen.concat()
}

#[test]
fn without_the_peak_there_is_no_ratio_limit_or_recommendation() {
    let after_peak = vec![segment(0, GIB, State::Live), segment(GIB, 3 * GIB, State::Free)];
    for history in [vec![], vec![entry(Action::FreeCompleted, GIB, 4096)]] {
        let path = stored(after_peak.clone(), vec![history]);
        for text in all_that_people_see(&path) {
            assert!(text.contains("peak is unknown") && text.contains("_record_memory"), "{text}");
            for claim in ["× requested", "÷ requested", "smallest limit", "expandable_segments"] {
                assert!(!text.contains(claim), "{text}");
            }
        }
        for json in [replay(&path, &[]).json(), run(&["compare", &path, "--json"]).json()] {
            assert_eq!(json["peak_known"], false);
            assert_eq!(number(&json["pytorch"], "peak_reserved_bytes"), 4 * GIB);
        }
    }
    assert_eq!(replay("snapshots/graph_net.pickle", &[]).json()["peak_known"], true);
}

#[test]
fn other_devices_that_ran_out_of_memory_are_pointed_to() {
    let busy = (0..3).map(|n| entry(Action::Alloc, n * MIB, MIB)).collect();
    let failed = vec![entry(Action::OutOfMemory, 0, 2 * GIB)];
    let path = stored(vec![], vec![busy, failed.clone(), vec![], failed]);
    for text in all_that_people_see(&path) {
        assert!(text.contains("Device 1 ran out of memory; --from-device 1"), "{text}");
        assert!(text.contains("Device 3 ran out") && !text.contains("Device 2"), "{text}");
    }
    let chosen = replay(&path, &["--from-device", "1"]).json();
    assert_eq!(chosen["pytorch"]["devices_out_of_memory"], serde_json::json!([1, 3]));
    let notes = chosen["notes"].to_string();
    assert!(notes.contains("asked for 2.00 GiB") && !notes.contains("Device 1"), "{notes}");
}

#[test]
fn host_memory_is_said_to_be_left_out() {
    let path = "host/files/tests/data/torch-2.16.pickle";
    for text in all_that_people_see(path) {
        assert!(text.contains("host memory is left out") && text.contains("4.00 MiB"), "{text}");
    }
    assert!(!replay("snapshots/graph_net.pickle", &[]).out.contains("host memory"));
}

#[test]
fn a_private_pools_memory_serves_nobody_else_until_the_pool_is_gone() {
    let in_pool = |action| {
        let mut entry = entry(action, 0, GIB);
        entry.pool = Some((1, 0));
        entry
    };
    let captured = [Action::SegmentAlloc, Action::Alloc, Action::FreeCompleted].map(in_pool);
    let later = [Action::SegmentAlloc, Action::Alloc].map(|action| entry(action, GIB, GIB));
    let mut kept = segment(0, GIB, State::Free);
    kept.pool = (1, 0);

    let live = segment(GIB, GIB, State::Live);
    let path = stored(vec![kept, live.clone()], vec![[&captured[..], &later].concat()]);
    let figures = replay(&path, &["--verify", "--passes", "2"]).json();
    assert_eq!(number(&figures, "peak_reserved_bytes"), 2 * GIB);
    let comparison = run(&["compare", &path, "--json"]).json();
    for row in comparison["rows"].as_array().unwrap() {
        assert!(number(row, "smallest_limit_bytes") >= 2 * GIB, "{row:#}");
    }

    let history = [&captured[..], &[in_pool(Action::SegmentFree)], &later].concat();
    let figures = replay(&stored(vec![live], vec![history]), &["--lag", "step"]).json();
    assert_eq!(number(&figures, "peak_reserved_bytes"), GIB);
}
