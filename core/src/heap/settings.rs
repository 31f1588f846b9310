//! The settings, resolved against a device.

use super::pools::Kind;
use crate::config::{Backing, CrossStream, Limit};
use crate::hal::{Device, Quirks};
use crate::table::getters;
use crate::tuning::{SEGMENT_STEP, UNSPLIT_WASTE_DIVISOR};
use crate::{Config, Error, Feature, Result};

/// What a device says of itself once, when the allocator is opened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceFacts {
    total_bytes: u64,
    integrated: bool,
    reserves_at: bool,
    has_host_pages: bool,
    quirks: Quirks,
    /// `None` without virtual memory.
    granularity: Option<u64>,
}

impl DeviceFacts {
    pub(crate) fn of(device: &impl Device) -> Result<Self> {
        let granularity = device.virtual_memory().map(|vm| vm.granularity());
        if let Some(odd) = granularity.filter(|bytes| !bytes.is_power_of_two()) {
            return Err(Error::BadAlignment(odd));
        }
        Ok(Self {
            total_bytes: device.total_bytes(),
            integrated: device.is_integrated(),
            reserves_at: device.virtual_memory().is_some_and(|vm| vm.can_reserve_at()),
            has_host_pages: device.host_pages().is_some() && device.transfer().is_some(),
            quirks: device.quirks(),
            granularity,
        })
    }
}

/// How a free block serves a smaller request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    Split,
    Whole,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    quantum: u64,
    /// The largest block or region that the bins cover.
    largest: u64,
    limit: u64,
    /// What trimming keeps.
    floor: u64,
    small_page: u64,
    large_page: u64,
    device: DeviceFacts,
    config: Config,
    /// The settings that the allocator was opened with.
    opened: Config,
}

impl Settings {
    pub(super) fn new(config: &Config, device: DeviceFacts, largest: u64) -> Result<Self> {
        let smallest_page = device.granularity.unwrap_or(1).max(config.quantum);
        let mut settings = Self {
            quantum: config.quantum,
            largest,
            limit: 0,
            floor: 0,
            small_page: config.small_page_size.max(smallest_page),
            large_page: config.large_page_size.max(smallest_page),
            device,
            config: config.clone(),
            opened: config.clone(),
        };
        settings.resolve_limit();
        settings.require_spill_for(config).map(|()| settings)
    }

    fn require_spill_for(&self, config: &Config) -> Result<()> {
        match config.spill > 0 && !self.can_spill() {
            true => Err(Error::Unsupported(Feature::HostPages)),
            false => Ok(()),
        }
    }

    getters!(quantum: u64, largest: u64, limit: u64, floor: u64, small_page: u64, large_page: u64);

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn cross_stream(&self) -> CrossStream {
        self.config.cross_stream
    }

    pub(crate) fn device_bytes(&self) -> u64 {
        self.device.total_bytes
    }

    pub(super) fn set_limit(&mut self, limit: Limit) -> Result<()> {
        Config { limit, ..self.config.clone() }.validate()?;
        self.config.limit = limit;
        self.resolve_limit();
        Ok(())
    }

    fn resolve_limit(&mut self) {
        let total = self.device.total_bytes;
        let bytes = |amount| match amount {
            Limit::Fraction(share) => scale(total, share),
            Limit::Bytes(bytes) => bytes,
        };
        self.limit = bytes(self.config.limit);
        if self.device.integrated {
            self.limit = self.limit.min(total.saturating_sub(bytes(self.config.host_headroom)));
        }
    }

    pub(super) fn set_floor(&mut self, bytes: u64) {
        self.floor = bytes;
    }

    pub(super) fn reconfigure(&mut self, text: &str) -> Result<()> {
        let mut new = self.opened.clone();
        new.apply(text, |_| {})?;
        new.check_fixed(&self.opened, self.auto_backing())?;
        self.require_spill_for(&new)?;
        self.config = Config { limit: self.config.limit, backing: self.config.backing, ..new };
        Ok(())
    }

    /// The total above which a miss first releases idle memory.
    pub(crate) fn collection_threshold(&self) -> u64 {
        self.config.garbage_collection_threshold.map_or(u64::MAX, |share| scale(self.limit, share))
    }
}

/// Sizes.
impl Settings {
    pub(crate) fn adapts(&self) -> bool {
        self.config.adapts()
    }

    pub(crate) fn smallest_page(&self) -> u64 {
        self.device.granularity.unwrap_or(1).max(self.quantum)
    }

    pub(super) fn rounds_to_octaves(&self) -> bool {
        self.config.roundup_power2_divisions.iter().any(|&divisions| divisions > 1)
    }

    /// The size of the block that serves `bytes`, which is at most `largest`.
    pub(crate) fn round(&self, bytes: u64) -> u64 {
        let bytes = bytes.max(1);
        let octave = bytes.ilog2();
        let divisions =
            self.config.roundup_power2_divisions[octave.saturating_sub(20).min(15) as usize];
        let step = if divisions > 1 { (1 << octave) / u64::from(divisions) } else { 0 };
        bytes.next_multiple_of(step.max(self.quantum))
    }

    /// Whether, and how, a free block of `available` bytes serves `size`.
    pub(super) fn fit(&self, kind: Kind, unsplit: bool, size: u64, available: u64) -> Option<Fit> {
        let waste = available - size;
        let Config { max_split_size, max_non_split_rounding, .. } = self.config;
        let about_the_same = |step: u64| waste < step.max(size / UNSPLIT_WASTE_DIVISOR);
        // Rounding can make the segment that is taken for a request oversize. It must serve again.
        let is_its_own_segment = size < max_split_size
            && (waste < 2 * SEGMENT_STEP || available <= self.config.large_segment_size);
        let fits_whole = match kind {
            Kind::Dedicated => about_the_same(self.small_page),
            Kind::Plain | Kind::Custom if unsplit => about_the_same(SEGMENT_STEP),
            Kind::Plain | Kind::Custom if available >= max_split_size && !is_its_own_segment => {
                size >= max_split_size && waste < max_non_split_rounding
            }
            _ => return Some(Fit::Split),
        };
        fits_whole.then_some(Fit::Whole)
    }
}

/// What the driver allows.
impl Settings {
    pub(crate) fn has_quirk(&self, quirk: Quirks) -> bool {
        self.device.quirks.intersects(quirk)
    }

    /// What [`Backing::Auto`] means on this device.
    pub(crate) fn auto_backing(&self) -> Backing {
        let sound = !self.has_quirk(Quirks::MAPPINGS_LOSE_WRITES);
        if self.device.granularity.is_some() && sound { Backing::Paged } else { Backing::Plain }
    }

    pub(crate) fn double_maps(&self) -> bool {
        self.config.double_map && !self.has_quirk(Quirks::NO_DOUBLE_MAP)
    }

    /// Whether releasing a page fails to give its memory back at once.
    pub(crate) fn keeps_released_pages(&self) -> bool {
        self.has_quirk(Quirks::RELEASE_LEAKS | Quirks::RELEASE_NEEDS_UNRESERVE)
    }

    /// Whether pages can go back while their addresses stay, or can be taken again at once.
    pub(crate) fn can_pause(&self) -> bool {
        let needs_unreserve = self.has_quirk(Quirks::RELEASE_NEEDS_UNRESERVE);
        !self.has_quirk(Quirks::RELEASE_LEAKS) && (!needs_unreserve || self.device.reserves_at)
    }

    /// An integrated GPU's memory is the host's already. And a driver that keeps released pages
    /// could not give host pages back.
    pub(crate) fn can_spill(&self) -> bool {
        self.device.has_host_pages && !self.device.integrated && !self.keeps_released_pages()
    }

    /// Whether an unmap leaves the device's streams running.
    pub(crate) fn unmaps_freely(&self) -> bool {
        !self.has_quirk(Quirks::UNMAP_SYNCHRONIZES)
    }
}

pub(crate) fn scale(bytes: u64, factor: f64) -> u64 {
    (bytes as f64 * factor) as u64
}
