//! Whether an out-of-memory report blames the real cause, and advises only what could help.

use crate::model::Model;
use crate::shadow::{Kind, Place};
use pagequilt::OutOfMemory;
use pagequilt::hal::Device;
use pagequilt::inspect::BlockInfo;

impl Model {
    pub(crate) fn judge_advice(&self, report: &OutOfMemory, pool: Place) {
        let (text, kind) = (report.to_string(), self.shadow.pools[pool].kind);
        assert!(text.starts_with("out of memory"));
        let smallest_page = self.device.virtual_memory().map(|vm| vm.granularity());
        if text.contains("smaller pages") {
            let larger = |block: &BlockInfo| {
                Some(block.page_size) > smallest_page
                    && self.shadow.pools[self.place_of(block)].kind != Kind::Guarded
            };
            assert!(self.listing().iter().any(larger), "no page could be smaller: {text}");
        }
        if text.contains("expandable_segments") {
            let could_page = smallest_page.is_some() && self.uses(Kind::Segments);
            assert!(could_page, "pages are not to be had, or are in use: {text}");
        }
        // Whole idle segments would have made room, had a capture not forbidden freeing them.
        if kind == Kind::Segments
            && self.shadow.capture.is_some_and(|capture| capture.id.is_some())
            && self.undisturbed()
            && report.pending == 0
        {
            let room = report.limit.saturating_sub(report.reserved - self.idle_bytes(None));
            let capture_is_cause = report.reserved + report.requested > report.limit
                && report.requested + self.setup.config.large_segment_size <= room
                && self.shadow.pools[pool].limit == u64::MAX;
            assert!(
                !capture_is_cause || text.contains("capture"),
                "the capture is to blame: {text}"
            );
        }
    }
}
