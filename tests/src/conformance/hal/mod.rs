//! Cases for the device traits, a file a capability.

mod graphs;
mod memory;
#[cfg(unix)]
mod sharing;
mod signals;
mod streams;
mod transfer;
mod virtual_memory;

use super::Case;
use super::rig::{Rig, Step, Stop};
use pagequilt::{Address, MIB};

pub(super) const GROUPS: &[&[Case]] = &[
    streams::CASES,
    virtual_memory::CASES,
    memory::CASES,
    transfer::CASES,
    graphs::CASES,
    #[cfg(unix)]
    sharing::CASES,
    signals::CASES,
];

/// Spoils the device's count of mismatches, so it comes after every case that reads the count.
pub(super) const LAST: &[Case] =
    &[Case::new("probe/one_wrong_byte_is_noticed", transfer::one_wrong_byte_is_noticed).misuse()];

/// Handles that no device has handed out.
const UNKNOWN_HANDLES: [u64; 2] = [0, u64::MAX - 7];

/// Aligned for any device, and far below the addresses that drivers hand out.
const FOREIGN: Address = Address(1 << 30);

/// Words whose bytes all differ, so that a shifted pattern shows.
const WORD: u32 = 0x0403_0201;
const OTHER_WORD: u32 = 0xD4C3_B2A1;

/// More than the device has, in whole granules.
fn too_much(rig: &Rig) -> u64 {
    rig.device.total_bytes().saturating_mul(4) >> 30 << 30 | 1 << 30
}

/// Checks that the device's free memory falls with `take` and rises again with `give_back`. Other
/// processes move that figure too, so half of the change is enough, in one try of three.
fn memory_comes_and_goes<T>(
    rig: &Rig,
    take: impl Fn(u64) -> Step<T>,
    give_back: impl Fn(T, u64) -> Step,
) -> Step {
    const BYTES: u64 = 64 * MIB;
    let mut seen = [0; 3];
    for _ in 0..3 {
        seen[0] = rig.device.free_bytes()?;
        let taken = take(BYTES)?;
        seen[1] = rig.device.free_bytes()?;
        give_back(taken, BYTES)?;
        seen[2] = rig.device.free_bytes()?;
        if seen[0].min(seen[2]).saturating_sub(seen[1]) >= BYTES / 2 {
            return Ok(());
        }
    }
    Err(Stop::fail(format_args!("free bytes before, with and after {BYTES} were {seen:?}")))
}
