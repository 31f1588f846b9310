//! The range of each setting.

use super::{Config, ConfigError, Limit, keys::Key};
use crate::{GIB, KIB, MIB};

impl Config {
    /// Checks that every field is in its range.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let fault = self.rules().into_iter().find(|&(_, holds)| !holds);
        fault.map_or(Ok(()), |(key, _)| Err(ConfigError::bad_value(key, "")))
    }

    fn rules(&self) -> [(Key, bool); 9] {
        let power_of_two =
            |bytes: u64, least, most| bytes.is_power_of_two() && (least..=most).contains(&bytes);
        let fraction = match self.limit {
            Limit::Fraction(share) => share,
            Limit::Bytes(_) => 1.0,
        };
        let threshold = self.garbage_collection_threshold;
        [
            (Key::Slack, self.slack >= 0.0),
            (Key::SmallPageSize, power_of_two(self.small_page_size, 1, GIB)),
            (Key::LargePageSize, power_of_two(self.large_page_size, self.small_page_size, GIB)),
            (Key::Quantum, power_of_two(self.quantum, 16, 64 * KIB)),
            (Key::MemoryFraction, (0.0..=1.0).contains(&fraction)),
            (Key::LargeSegmentSize, (10 * MIB + 1..=1024 * GIB).contains(&self.large_segment_size)),
            (Key::MaxSplitSize, self.max_split_size >= self.large_segment_size),
            (Key::RoundupDivisions, self.roundup_divisions.iter().all(|n| n.count_ones() <= 1)),
            (Key::GarbageCollectionThreshold, threshold.is_none_or(|at| at > 0.0 && at < 1.0)),
        ]
    }
}
