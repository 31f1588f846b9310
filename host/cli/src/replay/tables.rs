//! The sizes of the allocator's tables for one job.

use super::Setup;
use crate::source::Source;
use pagequilt::Capacity;
use pagequilt_runtime::Builder;

/// The usual tables, but no smaller than the job's live blocks need, and no larger than the job
/// could fill: a limit on the process's addresses counts them whole.
pub(super) fn fitted(source: &Source, setup: &Setup, device_bytes: u64) -> Capacity {
    let narrow = |count: usize| count.try_into().unwrap_or(u32::MAX);
    let trace = source.trace();
    // Pages that have moved stay mapped at their old addresses, up to several times the peak.
    let mapped = device_bytes.saturating_add(trace.peak_bytes().saturating_mul(16)).min(1 << 40);
    let streams = narrow(trace.streams().max(2));
    let [least, most] = [trace.slots(), 2 * trace.events().len()]
        .map(|blocks| Capacity::for_budget(mapped, narrow(blocks), streams));
    let lists = most.free_lists.saturating_mul(narrow(2 * (source.pools().len() + 1)));

    let mut capacity = Builder::default_capacity();
    capacity.blocks = capacity.blocks.clamp(least.blocks, most.blocks);
    capacity.holds = capacity.holds.clamp(least.holds, most.holds);
    capacity.mappings = most.mappings;
    capacity.free_lists = capacity.free_lists.min(lists);
    capacity.imports = 0;
    if !setup.record {
        capacity.history = 0;
    }
    capacity
}
