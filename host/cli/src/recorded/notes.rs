//! What the user must know to read a snapshot's figures rightly.

use super::Recorded;
use crate::text::count;
use pagequilt::Bytes;
use pagequilt_files::snapshot::{Failure, Gap, HOW_TO_RECORD};

impl Recorded {
    pub(crate) fn notes(&self) -> Vec<String> {
        let notes = [
            self.choice_of_device(),
            self.failures_elsewhere(),
            self.job.gap.map(unknown_peak).or_else(|| self.late_start()),
            self.private_pools(),
            self.host_memory(),
            self.worst_failure(),
        ];
        notes.into_iter().flatten().collect()
    }

    fn choice_of_device(&self) -> Option<String> {
        let (device, all) = (self.facts.device, &self.devices);
        (all.len() > 1)
            .then(|| format!("This is device {device} of {all:?}; --from-device picks another."))
    }

    fn failures_elsewhere(&self) -> Option<String> {
        let devices = self.facts.devices_out_of_memory.iter();
        let lines = devices.filter(|&&device| device != self.facts.device).map(|device| {
            format!("Device {device} ran out of memory; --from-device {device} shows it.")
        });
        Some(lines.collect::<Vec<_>>().join("\n")).filter(|text| !text.is_empty())
    }

    fn late_start(&self) -> Option<String> {
        let held = self.job.reserved.first().map_or(0, |&(_, bytes)| bytes);
        (self.job.initial_blocks > 0 || held > 0).then(|| {
            format!(
                "The history starts mid-run, with {} already live. PyTorch already held {},\n\
                 so its figure may owe something to earlier work that is not replayed.",
                count(self.job.initial_blocks, "block"),
                Bytes(held),
            )
        })
    }

    fn private_pools(&self) -> Option<String> {
        (self.facts.private_pools > 0).then(|| {
            format!(
                "The job used {}, for graphs or as MemPools. The replay keeps their memory apart too.",
                count(self.facts.private_pools, "private pool")
            )
        })
    }

    fn host_memory(&self) -> Option<String> {
        let bytes = self.facts.host_reserved_bytes;
        (bytes > 0 || self.host_events > 0).then(|| {
            format!(
                "Pinned host memory is left out of these figures: the snapshot has {} of it, and {}.",
                Bytes(bytes),
                count(self.host_events, "event"),
            )
        })
    }

    fn worst_failure(&self) -> Option<String> {
        let need = |failure: &&Failure| failure.bytes.saturating_add(failure.live_bytes);
        let worst = self.job.failures.iter().max_by_key(need)?;
        Some(format!(
            "The job ran out of memory {}. At worst it asked for {} with {} in use and {} \
             reserved.\nFailed requests are not replayed: to serve that one, any allocator \
             needs {} or more.",
            count(self.job.failures.len(), "time"),
            Bytes(worst.bytes),
            Bytes(worst.live_bytes),
            Bytes(worst.reserved_bytes),
            Bytes(need(&worst)),
        ))
    }
}

fn unknown_peak(gap: Gap) -> String {
    let options = match gap {
        Gap::NoHistory => "",
        _ => "\nLeave `enabled`, `max_entries` and `skip_actions` at their defaults.",
    };
    format!("The job's peak is unknown: {gap}.\n{HOW_TO_RECORD}{options}")
}
