//! Whether garbage collection releases the pages that have been idle the longest.

use crate::model::Model;
use crate::shadow::{Data, Shadow};
use pagequilt::Address;
use pagequilt::config::CrossStream;
use pagequilt::hal::PageHandle;
use pagequilt::inspect::{BlockInfo, BlockState};
use pagequilt_hal_mock::{Call, MappedPage};
use std::collections::BTreeMap;

/// When a block was last freed from each page, where that is known. Time is counted in mappings, as
/// the allocator need not tell two frees apart unless a miss lies between them.
pub(crate) type Ages = BTreeMap<u64, u64>;

/// The whole pages of a free block.
#[derive(Debug)]
pub(crate) struct IdleRun {
    region: Address,
    pages: Vec<MappedPage>,
    oldest: u64,
    newest: u64,
}

impl Shadow {
    pub(crate) fn note_ages(&mut self, freed: &Data) {
        let Some(ages) = &mut self.ages else { return };
        let (start, end) = (freed.address.0, freed.address.0 + freed.len.max(1));
        let now = self.device.calls(Call::GrantAccess);
        // A block with a hold becomes idle at some later time.
        let held = freed.word.is_none() || !freed.readers.is_empty() || !self.loans.is_empty();
        for page in self.device.mappings() {
            if page.at.0 < end && start < page.at.0 + page.bytes {
                let _ =
                    if held { ages.remove(&page.page.0) } else { ages.insert(page.page.0, now) };
            }
        }
    }
}

impl Model {
    /// For when pages may have been used by something that the shadow did not see freed.
    pub(crate) fn forget_ages(&mut self) {
        self.shadow.ages = self.setup.config.garbage_collection_threshold.map(|_| Ages::new());
    }

    /// The runs that a collection could take now, as far as their ages are known.
    pub(crate) fn collectable_runs(&self) -> Vec<IdleRun> {
        let Some(ages) = &self.shadow.ages else { return Vec::new() };
        let by_fences = [CrossStream::Finished, CrossStream::Wait];
        let known_finished = by_fences.contains(&self.setup.config.cross_stream)
            && self.shadow.streams.iter().all(|stream| !stream.foreign && !stream.retired)
            && self.device_is_idle();
        if !known_finished || !self.could_wait() || self.driver_keeps_pages() {
            return Vec::new();
        }
        let mappings = self.device.mappings();
        let run = |block: &BlockInfo| {
            let inside = |page: &&MappedPage| {
                block.address <= page.at && page.at.0 + page.bytes <= block.address.0 + block.size
            };
            let pages: Vec<_> = mappings.iter().filter(inside).copied().collect();
            let times: Vec<_> =
                pages.iter().map(|it| ages.get(&it.page.0).copied()).collect::<Option<_>>()?;
            let (&oldest, &newest) = (times.iter().min()?, times.iter().max()?);
            Some(IdleRun { region: block.region, pages, oldest, newest })
        };
        self.listing().iter().filter(|it| it.state == BlockState::Free).filter_map(run).collect()
    }

    /// For a request that was served short of the limit, with the runs from before it.
    pub(crate) fn judge_collection(&self, runs: &[IdleRun]) {
        if runs.len() < 2 || !self.had_to_be_thrifty() {
            return;
        }
        let is_released = |page: PageHandle| self.device.times_mapped(page).is_none();
        let lost_pages = |run: &&IdleRun| run.pages.iter().any(|page| is_released(page.page));
        for released in runs.iter().filter(lost_pages) {
            let is_older =
                |run: &&IdleRun| run.region == released.region && run.newest < released.oldest;
            let kept = runs.iter().filter(is_older).find(|run| !lost_pages(run));
            assert!(kept.is_none(), "{released:x?} was collected before the older {kept:x?}");
        }
    }
}
