//! Whether a history shows its job's peak.

use super::{Action, Entry, Job};

/// What one part-filled segment of each size can leave idle, and so needs no other explanation.
const SEGMENT_SLACK: u64 = 32 << 20;
/// Nor does one part in this many of the memory held.
const NEGLIGIBLE_PARTS: u64 = 20;

/// Why a history does not show its job's peak. It prints as a clause for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Gap {
    /// Nothing was recorded.
    #[error("this snapshot has no history")]
    NoHistory,
    /// The history has other events only.
    #[error("this snapshot's history holds no request")]
    NoRequests,
    /// The ring kept too little of the job.
    #[error("this snapshot's history is too short to account for the memory that was held")]
    TooShort,
    /// Frees were left out of the recording.
    #[error("this snapshot's history leaves out the frees")]
    NoFrees,
}

impl Gap {
    /// `live_at_start` is the size of the blocks that are older than the history.
    pub(super) fn find(history: &[Entry], job: &Job, live_at_start: u64) -> Option<Self> {
        let has = |action| history.iter().any(|entry| entry.action == action);
        let requests = history.iter().filter(|entry| entry.action == Action::Alloc);
        let requested = requests.map(|entry| entry.bytes).fold(0, u64::saturating_add);
        let held_at_start = job.reserved.first().map_or(0, |&(_, bytes)| bytes);
        // Memory that all the requests together could not fill was taken for an earlier peak.
        let unexplained = held_at_start.saturating_sub(live_at_start).saturating_sub(requested);
        let tolerance = SEGMENT_SLACK.max(job.peak_reserved_bytes() / NEGLIGIBLE_PARTS);
        // Recording with `enabled="state"` keeps a ring of one entry.
        let is_last_entry_only = history.len() == 1 && held_at_start > 0;
        let has_frees = has(Action::FreeRequested) || has(Action::FreeCompleted);
        let is_overfull = (1..job.trace.peak_bytes()).contains(&job.peak_reserved_bytes());

        if history.is_empty() {
            Some(Self::NoHistory)
        } else if !has(Action::Alloc) {
            Some(Self::NoRequests)
        } else if is_last_entry_only || unexplained > tolerance {
            Some(Self::TooShort)
        } else if !has_frees && is_overfull {
            Some(Self::NoFrees)
        } else {
            None
        }
    }
}
