//! The range of each setting, and which can change.

use super::{Backing, Config, ConfigError, Limit, keys::Key};
use crate::{GIB, KIB, MIB};

impl Config {
    /// Checks that every field is in its range.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let fault = self.rules().into_iter().find(|&(_, holds)| !holds);
        fault.map_or(Ok(()), |(key, _)| Err(ConfigError::bad_value(key, "")))
    }

    /// Checks that these differ from `opened` only in what an open allocator can change. `auto` is
    /// what [`Backing::Auto`] means on its device.
    pub(crate) fn check_fixed(&self, opened: &Self, auto: Backing) -> Result<(), ConfigError> {
        let backing = |of: &Self| if of.backing == Backing::Auto { auto } else { of.backing };
        let ordered = |of: &Self| of.backing == Backing::Ordered;
        let kept = [
            (Key::Backend, ordered(self) == ordered(opened)),
            (Key::ExpandableSegments, backing(self) == backing(opened)),
            (Key::CrossStream, self.cross_stream == opened.cross_stream),
            (Key::Limit, self.limit == opened.limit),
            (Key::SmallPageSize, self.small_page_size == opened.small_page_size),
            (Key::LargePageSize, self.large_page_size == opened.large_page_size),
            (Key::SmallPagesUntil, self.small_pages_until == opened.small_pages_until),
            (Key::Quantum, self.quantum == opened.quantum),
            (Key::DoubleMap, self.double_map == opened.double_map),
            (Key::DeviceFence, self.device_fence == opened.device_fence),
            (Key::HostHeadroom, self.host_headroom == opened.host_headroom),
            (Key::Exportable, self.exportable == opened.exportable),
            (Key::PlainGraphPools, self.plain_graph_pools == opened.plain_graph_pools),
            (Key::Guard, self.guard == opened.guard),
            (Key::Shareable, self.shareable == opened.shareable),
        ];
        let capacities = self.capacity.values().zip(opened.capacity.values());
        let capacities = capacities.map(|((key, now), (_, then))| (key, now == then));
        let changed = kept.into_iter().chain(capacities).find(|&(_, is_kept)| !is_kept);
        changed.map_or(Ok(()), |(key, _)| Err(ConfigError::fixed(key)))
    }

    fn rules(&self) -> [(Key, bool); 10] {
        let power_of_two =
            |bytes: u64, least, most| bytes.is_power_of_two() && (least..=most).contains(&bytes);
        let within_device = |limit| match limit {
            Limit::Fraction(share) => (0.0..=1.0).contains(&share),
            Limit::Bytes(_) => true,
        };
        let threshold = self.garbage_collection_threshold;
        [
            (Key::Slack, self.slack >= 0.0),
            (Key::SmallPageSize, power_of_two(self.small_page_size, 1, GIB)),
            (Key::LargePageSize, power_of_two(self.large_page_size, self.small_page_size, GIB)),
            (Key::Quantum, power_of_two(self.quantum, 16, 64 * KIB)),
            (Key::Limit, within_device(self.limit)),
            (Key::HostHeadroom, within_device(self.host_headroom)),
            (Key::LargeSegmentSize, (10 * MIB + 1..=1024 * GIB).contains(&self.large_segment_size)),
            (Key::MaxSplitSize, self.max_split_size >= self.large_segment_size),
            (
                Key::RoundupDivisions,
                self.roundup_power2_divisions.iter().all(|n| n.count_ones() <= 1),
            ),
            (Key::GarbageCollectionThreshold, threshold.is_none_or(|at| at > 0.0 && at < 1.0)),
        ]
    }
}
