//! Snapshots in and out, `compare`, and the report.

mod common;

use common::{MIB, number, replay, run, scratch, store, trace};
use pagequilt_files::snapshot::{Action, Entry, Frame, State};
use pagequilt_files::{Input, Snapshot};
use std::sync::Arc;

const GRAPH_NET: &str = "snapshots/graph_net.pickle";

fn load(path: &str) -> Snapshot {
    let path = std::path::Path::new("../..").join(path);
    let Ok(Input::Snapshot(snapshot)) = pagequilt_files::open(path) else { panic!("no snapshot") };
    snapshot
}

#[test]
fn a_snapshot_is_replayed_beside_what_pytorch_reserved() {
    let figures = replay("snapshots/serve_streams_expandable.pickle", &["--verify"]).json();
    assert_eq!(number(&figures, "peak_requested_bytes"), 4_548_496_376);
    assert_eq!(number(&figures["pytorch"], "peak_reserved_bytes"), 7_608_467_456);
    assert!(number(&figures, "peak_reserved_bytes") < 5_000_000_000);
}

#[test]
fn a_snapshot_with_no_history_is_explained_with_a_hint() {
    let mut snapshot = load(GRAPH_NET);
    snapshot.histories.clear();
    let path = store(&snapshot);
    for command in [&["compare", &path][..], &["replay", &path, "--device", "mock"]] {
        let ran = run(command);
        assert!(ran.code == 0 && ran.out.contains("7.96 GiB was reserved"), "{}", ran.out);
        assert!(ran.out.contains("_record_memory_history()"), "{}", ran.out);
    }
    let figures = replay(&path, &[]).json();
    let state = figures["pytorch"]["final_state"].as_object().unwrap();
    let parts = state.iter().filter(|(name, _)| *name != "reserved_bytes");
    assert_eq!(parts.map(|(_, bytes)| bytes.as_u64().unwrap()).sum::<u64>(), 8_552_185_856);
}

#[test]
fn the_longest_history_is_the_default_and_a_failed_request_is_reported() {
    let alloc = |bytes| Entry::new(Action::Alloc, 4096, bytes, 0);
    let mut snapshot = Snapshot::default();
    snapshot.histories =
        vec![vec![alloc(100)], vec![alloc(MIB), Entry::new(Action::OutOfMemory, 0, 3 * MIB, 0)]];
    let path = store(&snapshot);
    let longest = replay(&path, &[]).json();
    assert_eq!(number(&longest, "peak_requested_bytes"), MIB);
    assert!(longest["notes"].to_string().contains("needs 4.00 MiB or more"), "{longest:#}");
    assert_eq!(number(&replay(&path, &["--from-device", "0"]).json(), "peak_requested_bytes"), 100);
    replay(&path, &["--from-device", "2"]).assert_fails(2, "its devices are [0, 1]");
}

#[test]
fn a_written_snapshot_tiles_its_segments_and_replays_the_same() {
    for conf in ["", "expandable_segments:False"] {
        let path = scratch("out.pickle");
        let first = replay(GRAPH_NET, &["--conf", conf, "--snapshot", &path]).json();
        let snapshot = load(&path);
        for segment in &snapshot.segments {
            let end = segment.blocks.iter().fold(segment.address, |at, block| {
                assert_eq!(block.address, at);
                at + block.bytes
            });
            assert_eq!(end, segment.address + segment.bytes);
        }
        let blocks = snapshot.segments.iter().flat_map(|segment| &segment.blocks);
        assert_eq!(blocks.filter(|block| block.state == State::Live).count(), 39);

        let again = replay(&path, &["--conf", conf]).json();
        for field in ["ops", "peak_requested_bytes", "peak_reserved_bytes", "page_moves"] {
            assert_eq!(again[field], first[field], "{field}");
        }
        assert_eq!(again["pytorch"]["peak_reserved_bytes"], first["peak_reserved_bytes"]);
    }
}

#[test]
fn compare_agrees_with_replay_and_its_limits_are_tight() {
    let comparison = run(&["compare", GRAPH_NET, "--json"]).json();
    let rows = comparison["rows"].as_array().unwrap();
    let tuned = comparison["tuned_rows"].as_array().unwrap();
    assert_eq!((rows.len(), tuned.len()), (11, 5));
    for row in rows.iter().chain(tuned) {
        let conf = row["conf"].as_str().unwrap();
        let free = replay(GRAPH_NET, &["--conf", conf]).json();
        assert_eq!(free["peak_reserved_bytes"], row["peak_reserved_bytes"], "{conf}");
        assert_eq!(free["page_moves"], row["page_moves"], "{conf}");
        let limit = number(row, "smallest_limit_bytes");
        let codes = [limit, limit - 2 * MIB]
            .map(|limit| replay(GRAPH_NET, &["--conf", conf, "--limit", &limit.to_string()]).code);
        assert_eq!(codes, [0, 1], "{conf}");
    }
}

#[test]
fn compare_tries_page_sizes_and_slack() {
    let path = trace("alloc,1,520M,0 alloc,2,1M,0");
    let out = run(&["compare", &path]).out;
    assert!(out.contains("pages with") && out.contains("slack:10%"), "{out}");
    let tuned = &run(&["compare", &path, "--json"]).json()["tuned_rows"][2];
    assert_eq!(tuned["tuning"], "large_page_size:32MiB");
    assert_eq!(number(tuned, "peak_reserved_bytes"), 546 * MIB);
}

#[test]
fn compare_says_that_it_simulates_and_ends_with_the_string_to_use() {
    let out = run(&["compare", GRAPH_NET]).out;
    assert!(out.contains("simulated") && out.contains("PyTorch"), "{out}");
    assert!(
        out.ends_with("\nPAGEQUILT_CONF=expandable_segments:True,cross_stream:all_finished\n"),
        "{out}"
    );

    let handover = trace("alloc,1,64M,0 free,1,, alloc,2,64M,1");
    let out = run(&["compare", &handover, "--lag", "step", "--conf", " 'slack: 2%',"]).out;
    assert!(out.ends_with("=slack:2%,expandable_segments:True,cross_stream:wait\n"), "{out}");
    run(&["compare", &trace(&format!("alloc,1,{},0", u64::MAX))]).assert_fails(1, "out of memory");
}

#[test]
fn a_job_that_relies_on_all_finished_is_never_told_to_give_it_up() {
    let recommended = |path: &str, conf: &str| {
        let json = run(&["compare", path, "--lag", "step", "--conf", conf, "--json"]).json();
        json["recommended_conf"].as_str().unwrap().rsplit(',').next().unwrap().to_owned()
    };
    let handover = trace("alloc,1,64M,0 free,1,, alloc,2,64M,1");
    assert_eq!(recommended(&handover, ""), "cross_stream:wait");
    assert_eq!(recommended(&handover, "cross_stream:all_finished"), "cross_stream:all_finished");

    let mut snapshot = Snapshot::default();
    let entries = [(Action::Alloc, 0), (Action::FreeCompleted, 0), (Action::Alloc, 1)];
    snapshot.histories.push(entries.map(|(action, on)| Entry::new(action, 0, 64 * MIB, on)).into());
    assert_eq!(recommended(&store(&snapshot), ""), "cross_stream:all_finished");
}

#[test]
fn frame_names_stay_text_and_the_page_stays_small() {
    let name =
        format!("</summary><script>alert(1)</script>\x1b[2J\u{202e}{}", "\"".repeat(100_000));
    let frame = Arc::new(Frame::new(name, "<img src=x>.py", 1));
    let mut snapshot = load(GRAPH_NET);
    let blocks = snapshot.segments.iter_mut().flat_map(|segment| &mut segment.blocks);
    blocks.for_each(|block| block.frames = vec![frame.clone(); 100].into());
    snapshot.histories.clear();
    let (path, report) = (store(&snapshot), scratch("page.html"));

    let ran = run(&["replay", &path, "--device", "mock", "--report", &report]);
    assert!(ran.out.contains("alert(1)") && !ran.out.contains(['\x1b', '\u{202e}']), "{}", ran.out);
    let page = std::fs::read_to_string(report).unwrap();
    assert!(page.contains("&lt;script&gt;alert(1)") && page.contains("reserved by PyTorch"));
    assert!(!page.contains("<script") && !page.contains("<img") && page.len() < 2_500_000);
}

#[test]
fn the_report_shows_the_peak_and_not_the_end() {
    let path = trace("alloc,1,48M,0 alloc,2,3M,0 free,1,, free,2,, alloc,3,5M,0");
    for command in [&["compare", &path][..], &["replay", &path, "--device", "mock"]] {
        let report = scratch(&format!("{}.html", command[0]));
        assert_eq!(run(&[command, &["--report", &report]].concat()).code, 0);
        let page = std::fs::read_to_string(report).unwrap();
        assert!(page.contains("<td>48.00 MiB</td><td>94.1%</td><td>line 2</td>"), "{page}");
        assert!(page.contains("51.00 MiB in use of") && !page.contains("5.00 MiB"), "{page}");
    }
}

#[test]
fn a_replay_that_runs_out_of_memory_still_writes_its_files() {
    let (path, report, snapshot) =
        (trace("alloc,1,3M,0 alloc,2,64M,0"), scratch("page.html"), scratch("out.pickle"));
    replay(&path, &["--limit", "32MiB", "--report", &report, "--snapshot", &snapshot])
        .assert_fails(1, "line 3");
    let page = std::fs::read_to_string(report).unwrap();
    assert!(page.contains("Pages where the replay stopped") && page.contains("3.00 MiB in use of"));
    assert_eq!(load(&snapshot).job(0).unwrap().failures[0].bytes, 64 * MIB);
}
