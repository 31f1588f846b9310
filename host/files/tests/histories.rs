//! What a snapshot's history shows of its job: its peak, and its pools.

use pagequilt_files::snapshot::{Action, Block, Entry, Gap, Segment, State};
use pagequilt_files::{Input, Snapshot, open};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn entry(action: Action, address: u64, bytes: u64) -> Entry {
    Entry::new(action, address, bytes, 0)
}

fn segment(address: u64, bytes: u64, state: State) -> Segment {
    let mut segment = Segment::default();
    (segment.address, segment.bytes) = (address, bytes);
    segment.blocks.push(Block::new(address, bytes, bytes, state));
    segment
}

fn snapshot(segments: &[Segment], history: &[Entry]) -> Snapshot {
    let mut snapshot = Snapshot::default();
    (snapshot.segments, snapshot.histories) = (segments.to_vec(), vec![history.to_vec()]);
    snapshot
}

fn gap(segments: &[Segment], history: &[Entry]) -> Option<Gap> {
    snapshot(segments, history).job(0).unwrap().gap
}

fn brief(address: u64, bytes: u64) -> Vec<Entry> {
    [Action::Alloc, Action::FreeCompleted].map(|action| entry(action, address, bytes)).into()
}

#[test]
fn a_history_that_misses_the_peak_says_why() {
    let after_peak = [segment(0, GIB, State::Live), segment(GIB, 3 * GIB, State::Free)];
    assert_eq!(gap(&after_peak, &[]), Some(Gap::NoHistory));
    for action in [Action::FreeCompleted, Action::SegmentAlloc, Action::OutOfMemory] {
        assert_eq!(gap(&after_peak, &[entry(action, GIB, 3 * GIB)]), Some(Gap::NoRequests));
    }
    let last_request = [entry(Action::Alloc, 0, GIB)];
    assert_eq!(gap(&after_peak, &last_request), Some(Gap::TooShort));
    assert_eq!(gap(&after_peak[..1], &last_request), Some(Gap::TooShort));
    assert_eq!(gap(&after_peak, &vec![brief(GIB, MIB); 500].concat()), Some(Gap::TooShort));

    let never_freed = [1, 2, 3].map(|n| entry(Action::Alloc, GIB + n * MIB, 2 * GIB));
    assert_eq!(gap(&after_peak, &never_freed), Some(Gap::NoFrees));
}

#[test]
fn a_history_that_accounts_for_the_memory_shows_the_peak_however_short() {
    let after_peak = [segment(0, GIB, State::Live), segment(GIB, 3 * GIB, State::Free)];
    assert_eq!(gap(&after_peak, &brief(GIB, 3 * GIB)), None);
    let whole = [entry(Action::SegmentAlloc, 0, GIB), entry(Action::Alloc, 0, GIB)];
    assert_eq!(gap(&after_peak[..1], &whole), None);
    let little_idle =
        [segment(0, 10 * GIB, State::Live), segment(10 * GIB, 200 * MIB, State::Free)];
    assert_eq!(gap(&little_idle, &brief(10 * GIB, MIB)), None);
}

#[test]
fn a_real_ring_shows_the_peak_if_it_keeps_a_step() {
    let Ok(Input::Snapshot(whole)) = open("../../snapshots/graph_net.pickle") else { panic!() };
    let length = whole.histories[0].len();
    for (kept, shows_peak) in [(length, true), (length / 3, true), (10, false), (1, false)] {
        let job = snapshot(&whole.segments, &whole.histories[0][length - kept..]).job(0).unwrap();
        assert_eq!(job.gap.is_none(), shows_peak, "{kept} entries");
    }
}

#[test]
fn a_pool_is_found_by_its_id_and_ends_with_its_last_entry() {
    let in_pool = |mut entry: Entry| {
        entry.pool = Some((1, 0));
        entry
    };
    let mut history: Vec<_> = brief(0, GIB).into_iter().map(in_pool).collect();
    history.extend(brief(GIB, MIB));
    history.push(in_pool(entry(Action::SegmentFree, 0, GIB)));
    history.extend(brief(0, GIB));
    let pools = snapshot(&[], &history).job(0).unwrap().pools;
    let found = pools.iter().map(|pool| (pool.id, &pool.requests[..], pool.gone_after));
    assert!(found.eq([((1, 0), &[0][..], Some(4))]), "{pools:?}");
}

#[test]
fn without_ids_a_pool_is_found_by_its_segments_since_they_were_created() {
    let mut private = segment(0, GIB, State::Free);
    private.pool = (0, 7);
    let created = vec![entry(Action::SegmentAlloc, 0, GIB)];
    let history = [brief(0, MIB), created, brief(GIB - MIB, MIB), brief(GIB, MIB)].concat();
    let pools = snapshot(&[private], &history).job(0).unwrap().pools;
    let found = pools.iter().map(|pool| (pool.id, &pool.requests[..], pool.gone_after));
    assert!(found.eq([((0, 7), &[2][..], None)]), "{pools:?}");
}
