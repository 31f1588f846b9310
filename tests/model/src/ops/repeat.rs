//! A short job that is repeated, which shows whether memory that no work can use piles up.
//!
//! One request says little, since the allocator may rightly grow while it has not yet learnt that
//! a stream has finished. Over many, what it holds must stay within a few times what one job needs.

use crate::model::Model;
use crate::shadow::Kind;
use crate::{Ending, Job, LastUse, Tables};
use pagequilt::config::CrossStream;
use pagequilt::hal::{Device, Probe, StreamHandle, Streams, Transfer};
use pagequilt::{Error, Request, StreamId, StreamOptions};

const ROUNDS: usize = 12;

/// How many jobs' blocks may be held at once.
const MOST_HELD: u64 = 4;

const WORKS: &str = "the device works, and the tables have room";

impl Model {
    pub(crate) fn repeat(&mut self, job: Job) {
        let pool = &self.shadow.pools[0];
        let usable =
            !pool.paused && !self.device.is_lost() && !self.deceived && !self.fences_suspended;
        if !usable || !self.could_wait() || self.setup.tables != Tables::Roomy {
            return;
        }
        let bytes = (self.setup.total_bytes / 16) >> (job.size % 3);
        let before = self.allocator.stats().reserved_bytes.all.current;
        let other = self.register(job.foreign);
        let (mut open, mut most) = (vec![other.0], before);
        for _ in 0..ROUNDS {
            let own = self.register(job.foreign);
            self.run_job(bytes, job.last_use, own, other);
            most = most.max(self.allocator.stats().reserved_bytes.all.current);
            match job.ending {
                Ending::Retired => self.allocator.retire_stream(own.0).expect(WORKS),
                Ending::Abandoned => self.allocator.abandon_stream(own.0).expect(WORKS),
                Ending::Forgotten => open.push(own.0),
            }
            self.device.finish_all();
        }
        let (grown, allowed) = (most - before, self.allowance(bytes, job));
        assert!(grown <= allowed, "{grown} bytes piled up from jobs of {bytes}");
        open.into_iter().for_each(|stream| self.allocator.retire_stream(stream).expect(WORKS));
        self.allocator.synchronize().expect(WORKS);
        self.around.deliver_segments();
    }

    fn register(&self, foreign: bool) -> (StreamId, StreamHandle) {
        let (handle, options) =
            (self.device.create_stream().expect(WORKS), StreamOptions::default());
        let options = if foreign { options.foreign() } else { options };
        (self.allocator.register_stream(handle, options).expect(WORKS), handle)
    }

    fn run_job(
        &mut self,
        bytes: u64,
        last_use: LastUse,
        own: (StreamId, StreamHandle),
        other: (StreamId, StreamHandle),
    ) {
        let request = Request::new(bytes, own.0).in_pool(self.shadow.pools[0].id);
        let block = match self.allocator.allocate_with(request) {
            Ok(block) => block,
            Err(Error::OutOfMemory(_)) => return,
            Err(error) => return self.accept(Err(error)).unwrap_or(()),
        };
        let (address, word) = (block.address(), self.shadow.fresh_word());
        self.shadow.assert_vacant(address, bytes);
        self.device.fill(own.1, address, bytes, word).expect(WORKS);
        if matches!(last_use, LastUse::Recorded | LastUse::FreeOnOther) {
            self.shadow.order_handles(other.1, own.1).expect(WORKS);
            self.device.check(other.1, address, bytes, word).expect(WORKS);
        }
        self.shadow.expect_freed(match last_use {
            LastUse::Own => self.allocator.free(block),
            LastUse::FreeOnOwn => self.allocator.free_on(block, own.0),
            LastUse::FreeOnOther => self.allocator.free_on(block, other.0),
            LastUse::Recorded => {
                self.allocator.record_stream(&block, other.0).expect(WORKS);
                self.allocator.free(block)
            }
        });
    }

    /// How far jobs of `bytes` may make the total grow.
    fn allowance(&self, bytes: u64, job: Job) -> u64 {
        let config = &self.setup.config;
        let fences_device = config.device_fence && self.device.device_fences().is_some();
        let keeps_caches = match config.cross_stream {
            CrossStream::Never => true,
            CrossStream::AllFinished => !fences_device,
            _ => false,
        };
        // A foreign stream is fenced only by a call that names it, or with the whole device.
        let unfenced = match (job.foreign, job.ending, job.last_use) {
            (true, Ending::Retired, LastUse::Own) | (true, _, LastUse::FreeOnOwn) => false,
            (true, Ending::Forgotten, LastUse::Own) => true,
            (true, ..) | (false, Ending::Abandoned, _) => !config.device_fence,
            (false, ..) => false,
        };
        let unit = match self.shadow.pools[0].kind {
            Kind::Segments => config.large_segment_size,
            Kind::Ordered => return u64::MAX,
            _ => config.large_page_size,
        };
        if keeps_caches || unfenced || config.slack > 1.0 || self.setup.foolish_policy {
            return u64::MAX;
        }
        // The whole device is asked only once an eighth of the peak waits for it.
        let asks_device = job.foreign || matches!(job.ending, Ending::Abandoned);
        let peak = self.allocator.stats().allocated_bytes.all.peak;
        let waiting = if asks_device { (peak / 8).div_ceil(bytes) } else { 0 };
        (MOST_HELD + waiting) * bytes.next_multiple_of(config.small_page_size) + unit
    }
}
