//! The snapshot reader and writer.

use pagequilt_files::snapshot::{Action, Entry, Frame, PickleProblem};
use pagequilt_files::trace::Event;
use pagequilt_files::{Error, Input, Snapshot, open, read};
use std::sync::Arc;

fn snapshot(input: Result<Input, Error>) -> Snapshot {
    match input.unwrap() {
        Input::Snapshot(snapshot) => snapshot,
        _ => panic!("not read as a snapshot"),
    }
}

fn recorded(name: &str) -> Snapshot {
    snapshot(open(format!("../../snapshots/{name}.pickle")))
}

fn problem(pickle: &[u8]) -> PickleProblem {
    match read(pickle) {
        Err(Error::Pickle { problem, .. }) => problem,
        other => panic!("{other:?}"),
    }
}

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

/// A list of `count` references to one value, which takes place `memo` in the memo.
fn repeated(value: &[u8], memo: u8, count: usize) -> Vec<u8> {
    [b"](", value, &[b'q', memo], &[b'h', memo].repeat(count - 1), b"e"].concat()
}

fn dict(pairs: &[(&str, &[u8])]) -> Vec<u8> {
    let pairs: Vec<u8> = pairs.iter().flat_map(|(k, v)| [&text(k), *v].concat()).collect();
    [b"}(", &pairs[..], b"u"].concat()
}

fn pickle(value: &[u8]) -> Vec<u8> {
    [b"\x80\x04", value, b"."].concat()
}

#[test]
fn recorded_snapshots_give_pytorchs_peaks() {
    for (name, in_use, reserved, streams) in [
        ("graph_net", 7_739_771_372, 8_552_185_856, 1),
        ("serve_streams_expandable", 4_548_496_376, 7_608_467_456, 5),
    ] {
        let job = recorded(name).job(0).unwrap();
        assert_eq!((job.trace.peak_bytes(), job.peak_reserved_bytes()), (in_use, reserved));
        assert_eq!((job.trace.streams(), job.initial_blocks, job.reserved[0].1), (streams, 0, 0));
    }
}

#[test]
fn a_history_that_starts_mid_run_gets_the_blocks_that_were_live() {
    let mut snapshot = recorded("graph_net");
    let whole = snapshot.job(0).unwrap();
    let in_use = snapshot.histories[0].iter().scan(0, |live, entry| {
        match entry.action {
            Action::Alloc => *live += entry.bytes,
            Action::FreeCompleted => *live -= entry.bytes,
            _ => {}
        }
        Some(*live)
    });
    let later_peak = in_use.skip(899).max().unwrap();
    snapshot.histories[0].drain(..900);
    let cut = snapshot.job(0).unwrap();
    assert!(cut.initial_blocks > 30 && cut.reserved[0].1 > 0);
    assert_eq!(cut.trace.peak_bytes(), later_peak);
    assert_eq!(cut.peak_reserved_bytes(), whole.peak_reserved_bytes());
}

#[test]
fn every_protocol_gives_the_same_job_from_the_longest_history() {
    for protocol in 2..=5 {
        let snapshot = snapshot(open(format!("tests/data/protocol{protocol}.pickle")));
        assert_eq!((snapshot.devices(), snapshot.busiest_device()), (vec![0, 1], 1));
        assert_eq!((snapshot.settings.as_str(), snapshot.segments[0].pool), ("a:b", (0, 3)));
        assert_eq!(snapshot.segments[0].blocks[1].address, (1 << 47) + 1024);
        let job = snapshot.job(1).unwrap();
        let alloc = |slot, bytes| Event::Alloc { slot, bytes, stream: 0 };
        let free = |slot| Event::Free { slot };
        let events = [alloc(0, 1000), alloc(1, 2000), alloc(2, 70000), free(1), free(2)];
        assert_eq!(job.trace.events(), events);
        assert_eq!(job.reserved, [(0, 8192), (2, 78192), (5, 8192)]);
        assert_eq!((job.failures[0].bytes, job.failures[0].live_bytes), (1 << 40, 73000));
        assert_eq!(*job.stacks[0][0], Frame::new("forward", "modèle.py", 300));
    }
}

#[test]
fn without_a_history_the_trace_is_the_final_state() {
    let mut snapshot = recorded("graph_net");
    snapshot.histories.clear();
    let job = snapshot.job(snapshot.busiest_device()).unwrap();
    assert_eq!((job.trace.events().len(), job.initial_blocks), (39, 39));
    assert_eq!(job.peak_reserved_bytes(), 8_552_185_856);
}

#[test]
fn a_saved_snapshot_reads_back() {
    let mut original = recorded("serve_streams_expandable");
    let sizes = (0..64).flat_map(|bits| [1 << bits, u64::MAX >> bits]);
    original.histories.push(sizes.map(|n| Entry::new(Action::OutOfMemory, n, n, n)).collect());
    let path = format!("{}/saved.pickle.gz", env!("CARGO_TARGET_TMPDIR"));
    original.save(&path).unwrap();
    assert!(snapshot(open(path)) == original);

    original.segments[0].device = usize::MAX;
    assert_eq!(original.write(Vec::new()).unwrap_err().kind(), std::io::ErrorKind::InvalidInput);
}

#[test]
fn code_in_a_pickle_is_refused() {
    assert_eq!(problem(b"\x80\x02cbuiltins\nprint\n)R."), PickleProblem::Executes);
    let import = [text("builtins"), text("print"), b"\x93)R".to_vec()].concat();
    assert_eq!(problem(&pickle(&import)), PickleProblem::Executes);
}

#[test]
fn a_damaged_pickle_is_an_error_wherever_the_damage_is() {
    let whole = std::fs::read("tests/data/protocol4.pickle").unwrap();
    for cut in 1..whole.len() {
        assert_eq!(problem(&whole[..cut]), PickleProblem::Truncated);
    }
    assert_eq!(problem(b"\x80\x06N."), PickleProblem::Protocol(6));
    assert_eq!(problem(b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\xff"), PickleProblem::Truncated);
    for body in [&b""[..], b"e", b"h\x05", b"Nr\xff\xff\xff\x7f", b"}(Nu", b"N(Ne", b"]N(00e"] {
        assert_eq!(problem(&pickle(body)), PickleProblem::Damaged, "{}", body.escape_ascii());
    }
}

#[test]
fn a_wrong_shape_is_located() {
    let message = |value: &[u8]| read(&pickle(value)[..]).unwrap_err().to_string();
    assert!(message(b"}").ends_with("segments should be a list"));
    let entry =
        dict(&[("action", &text("alloc")), ("addr", b"K\x01"), ("size", b"J\xff\xff\xff\xff")]);
    let histories = repeated(&repeated(&entry, 0, 1), 1, 1);
    let error = message(&dict(&[("segments", b"]"), ("device_traces", &histories)]));
    assert!(error.contains("device_traces[0][0].size should be a whole number"), "{error}");
}

#[test]
fn deep_nesting_is_refused() {
    let lists = [b"]".repeat(200), b"a".repeat(199)].concat();
    for body in [lists, b"(".repeat(200), [&b"N"[..], &b"\x85".repeat(200)].concat()] {
        assert_eq!(problem(&pickle(&body)), PickleProblem::TooDeep);
    }
}

#[test]
fn shared_references_do_not_multiply() {
    // 2^60 leaves, and a list that holds itself, under keys that a snapshot does not use.
    let doubling = [&b"N"[..], &b"2\x86".repeat(60)].concat();
    let frames = repeated(&dict(&[("name", &text("f"))]), 0, 50_000);
    let action = text("alloc");
    let entry =
        dict(&[("action", &action), ("addr", b"K\x01"), ("size", b"K\x01"), ("frames", &frames)]);
    let histories = repeated(&repeated(&entry, 1, 50_000), 2, 1);
    let top =
        dict(&[("a", &doubling), ("b", b"]2a"), ("segments", b"]"), ("device_traces", &histories)]);
    let history = &snapshot(read(&pickle(&top)[..])).histories[0];
    assert_eq!((history.len(), history[0].frames.len()), (50_000, 50_000));
    assert!(Arc::ptr_eq(&history[0].frames, &history[49_999].frames));

    let blocks = repeated(&dict(&[("size", b"K\x01"), ("state", &text("inactive"))]), 0, 100_000);
    let segment = dict(&[("address", b"K\x01"), ("total_size", b"K\x01"), ("blocks", &blocks)]);
    let result = read(&pickle(&repeated(&segment, 1, 100_000))[..]);
    assert!(matches!(result, Err(Error::Repetitive)));
}

#[test]
fn an_old_blocks_frames_and_size_lie_under_its_history() {
    let list = |item: Vec<u8>| [b"]", &item[..], b"a"].concat();
    let frame = dict(&[("name", &text("build")), ("filename", &text("m.py")), ("line", b"K\x0c")]);
    let history = list(dict(&[("real_size", b"K\x64"), ("frames", &list(frame))]));
    let state = text("active_allocated");
    let blocks = list(dict(&[("size", b"K\x80"), ("state", &state), ("history", &history)]));
    let segment = dict(&[("address", b"K\x00"), ("total_size", b"K\x80"), ("blocks", &blocks)]);
    let block = &snapshot(read(&pickle(&list(segment))[..])).segments[0].blocks[0];
    assert_eq!((block.requested_bytes, &*block.frames[0]), (100, &Frame::new("build", "m.py", 12)));
}

/// The file is the real 2.16's; `data/record.py` is the job.
#[test]
fn a_recent_pytorchs_annotations_temporaries_pools_and_host_memory_are_understood() {
    const MIB: u64 = 1 << 20;
    let mut recorded = snapshot(open("tests/data/torch-2.16.pickle"));
    let job = recorded.job(0).unwrap();
    let sizes = job.trace.events().iter().filter_map(|event| match event {
        Event::Alloc { bytes, .. } => Some(bytes / MIB),
        _ => None,
    });
    assert_eq!(sizes.collect::<Vec<_>>(), [200, 192, 8, 300, 8, 64]);
    assert_eq!((job.trace.peak_bytes(), job.peak_reserved_bytes()), (372 * MIB, 564 * MIB));
    assert_eq!((job.gap, job.pools.len(), job.pools[0].requests.len()), (None, 1, 1));
    assert!(recorded.host.reserved_bytes == 4 * MIB && recorded.host.history_events > 0);

    let mut saved = Vec::new();
    recorded.write(&mut saved).unwrap();
    recorded.host = Default::default();
    assert!(snapshot(read(&saved[..])) == recorded);
}

#[test]
fn before_2_15_a_temporary_block_is_tagged_in_the_users_own_text() {
    for (metadata, kept) in [
        ("mallocWithAddress", 1),
        ("phase one\nmallocWithAddress", 1),
        ("testing mallocWithAddress", 3),
        ("", 3),
    ] {
        let entry = |(action, address)| {
            let (action, at, own) = (text(action), [b'K', address], text(metadata));
            dict(&[("action", &action), ("addr", &at), ("size", &at), ("user_metadata", &own)])
        };
        let entries = [("alloc", 1), ("alloc", 2), ("free_completed", 1)].map(entry).concat();
        let histories = [b"]](", &entries[..], b"ea"].concat();
        let top = dict(&[("segments", b"]"), ("device_traces", &histories)]);
        let history = &snapshot(read(&pickle(&top)[..])).histories[0];
        assert_eq!(history.len(), kept, "{metadata}");
        assert!(history.iter().any(|entry| entry.address == 2));
    }
}
