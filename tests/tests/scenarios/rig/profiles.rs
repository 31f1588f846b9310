//! Which devices a scenario runs on.

use pagequilt::GIB;
use pagequilt::hal::Quirks;
use pagequilt_hal_mock::{Lag, MockBuilder, MockDevice, Profile};

pub(crate) fn every_profile() -> impl Iterator<Item = Profile> {
    Profile::ALL.iter().copied()
}

/// The profiles with a driver that allocates.
pub(crate) fn allocating() -> impl Iterator<Item = Profile> {
    every_profile().filter(|profile| profile.has_allocator())
}

/// The profiles that get pages by default, and move them freely. `quirks` has the others.
pub(crate) fn paged() -> impl Iterator<Item = Profile> {
    let wary = Quirks::MAPPINGS_LOSE_WRITES | Quirks::UNMAP_SYNCHRONIZES;
    every_profile().filter(move |it| it.has_virtual_memory() && !it.quirks().intersects(wary))
}

/// The paged profiles without any of `quirks`.
pub(crate) fn paged_without(quirks: Quirks) -> impl Iterator<Item = Profile> {
    paged().filter(move |profile| !profile.quirks().intersects(quirks))
}

pub(crate) const KEEPS_RELEASED_PAGES: Quirks =
    Quirks::RELEASE_LEAKS.union(Quirks::RELEASE_NEEDS_UNRESERVE);

/// The paged profiles on which a released page returns to the device at once.
pub(crate) fn releasing() -> impl Iterator<Item = Profile> {
    paged_without(KEEPS_RELEASED_PAGES)
}

/// Each profile with no settings, and then the settings of each other backing on one profile.
pub(crate) fn and_other_backings(
    profiles: impl Iterator<Item = Profile>,
) -> impl Iterator<Item = (Profile, &'static str)> {
    let backings = ["expandable_segments:False", "backend:cudaMallocAsync", "guard:True"];
    profiles.map(|profile| (profile, "")).chain(backings.map(|settings| (Profile::Cuda, settings)))
}

/// A device of 1 GiB whose streams lag.
pub(crate) fn mock(profile: Profile) -> MockBuilder {
    MockDevice::builder(profile).total_bytes(GIB).lag(Lag::Manual)
}
