//! The work that real streams have queued on pinned blocks.
//!
//! A block has at most one use a stream, fenced behind the latest such work. Each use holds a lease,
//! so a freed block stays pending until its last use is swept away. The lock is held while a fence
//! is recorded, so that a later fence is never replaced by an earlier one, but never during a wait.

use crate::hal::{self, ErrorKind, FenceHandle, StreamHandle};
use crate::{Address, Block, Device, Result};
use pagequilt::platform::Lock;
use pagequilt::share::LeaseId;
use pagequilt::{Allocator, Platform};
use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The table is swept whenever it has doubled, past this size, since no miss may ever come to do it.
const FIRST_SWEEP: usize = 128;

/// A block's address, and then the device and the handle of a stream.
type Key = (u64, (u8, u64));

/// The end of some work.
#[derive(Debug)]
pub(super) struct Fence {
    device: Device,
    /// Without one, as after a failed record, only the whole device can vouch for the work.
    handle: Option<FenceHandle>,
    /// Later fences have greater ones.
    serial: u64,
    passed: AtomicBool,
}

impl Fence {
    pub(super) fn wait(&self) -> hal::Result<()> {
        if !self.was_waited_for() {
            let streams = self.device.streams();
            self.handle
                .map_or_else(|| streams.synchronize_device(), |it| streams.wait_on_host(it))?;
            self.passed.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Makes later work on a stream come after it.
    pub(super) fn precede(&self, device: &Device, stream: StreamHandle) -> hal::Result<()> {
        match self.handle {
            Some(handle) => device.streams().wait_on_device(stream, handle),
            None => self.wait(),
        }
    }

    fn was_waited_for(&self) -> bool {
        self.passed.load(Ordering::Acquire)
    }

    fn has_passed(&self) -> bool {
        self.handle.is_some_and(|handle| self.device.streams().fence_passed(handle) == Ok(true))
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Some(handle) = self.handle {
            self.device.streams().release_fence(handle);
        }
    }
}

#[derive(Debug)]
struct Use {
    fence: Arc<Fence>,
    lease: LeaseId,
    writes: bool,
}

/// The uses of one core's blocks. This is not a stable interface.
pub struct Uses<P: Platform>(P::SlowLock<Table>);

impl<P: Platform> Default for Uses<P> {
    fn default() -> Self {
        Self(Lock::new(Table::default()))
    }
}

#[derive(Debug, Default)]
struct Table {
    uses: BTreeMap<Key, Use>,
    last_serial: u64,
    left_by_last_sweep: usize,
}

/// The keys of one block's uses, or of all.
fn keys_of(block: Option<Address>) -> RangeInclusive<Key> {
    let (first, last) = block.map_or((0, u64::MAX), |block| (block.0, block.0));
    (first, (0, 0))..=(last, (u8::MAX, u64::MAX))
}

/// How many of one stream's fences, oldest first, have passed. Each vouches for those before it, so
/// a stream that has caught up costs one query.
fn count_passed(fences: &[(&Key, &Fence)]) -> usize {
    let known = fences.iter().rposition(|(_, it)| it.was_waited_for()).map_or(0, |at| at + 1);
    match fences[known..].split_last() {
        Some(((_, latest), earlier)) if !latest.has_passed() => {
            known + earlier.partition_point(|(_, it)| it.has_passed())
        }
        _ => fences.len(),
    }
}

impl Table {
    /// Takes the lease even if the fence fails. Gives back the use that this replaces.
    fn add(
        &mut self,
        (block, lease): (Address, LeaseId),
        (device, stream): (&Device, StreamHandle),
        writes: bool,
    ) -> (Option<Use>, hal::Result<()>) {
        let key = (block.0, (device.ordinal(), stream.0));
        let recorded = device.streams().record_fence(stream);
        self.last_serial += 1;
        let (handle, serial, passed) = (recorded.ok(), self.last_serial, AtomicBool::new(false));
        let fence = Arc::new(Fence { device: device.clone(), handle, serial, passed });
        let replaced = match self.uses.entry(key) {
            Entry::Occupied(mut old) => {
                let writes = writes || old.get().writes;
                Some(old.insert(Use { fence, lease, writes }))
            }
            Entry::Vacant(place) => {
                place.insert(Use { fence, lease, writes });
                None
            }
        };
        (replaced, recorded.map(drop))
    }

    fn remove_finished(&mut self, block: Option<Address>) -> Vec<Use> {
        let uses = self.uses.range(keys_of(block));
        let mut fences: Vec<_> = uses.map(|(key, it)| (key, &*it.fence)).collect();
        fences.sort_unstable_by_key(|((_, stream), fence)| (*stream, fence.serial));
        let streams = fences.chunk_by(|(left, _), (right, _)| left.1 == right.1);
        let finished = streams.flat_map(|fences| &fences[..count_passed(fences)]);
        let keys: Vec<Key> = finished.map(|(key, _)| **key).collect();
        let removed = keys.iter().filter_map(|key| self.uses.remove(key)).collect();
        if block.is_none() {
            self.left_by_last_sweep = self.uses.len();
        }
        removed
    }

    fn has_doubled(&self) -> bool {
        self.uses.len() >= FIRST_SWEEP.max(2 * self.left_by_last_sweep)
    }
}

// Uses are dropped with the lock free: a fence may be its device's last holder, and closing a device
// waits for it.
impl<P: Platform> Uses<P> {
    /// Queues work on a block, and notes it. The lease comes first, so that no failure leaves queued
    /// work without one.
    pub fn track(
        &self,
        core: &Allocator<P>,
        block: &Block,
        stream: (&Device, StreamHandle),
        writes: bool,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (at, lease) = (block.address(), core.lease(block)?);
        queue().inspect_err(|_| _ = core.end_lease(lease))?;
        let ((replaced, fenced), has_doubled) =
            self.0.with(|table| (table.add((at, lease), stream, writes), table.has_doubled()));
        if has_doubled {
            self.sweep(None, core);
        }
        replaced.map_or(Ok(()), |old| core.end_lease(old.lease)).and(Ok(fenced?))
    }

    /// Ends the finished uses of one block, or of all. Never waits.
    pub fn sweep(&self, block: Option<Address>, core: &Allocator<P>) {
        let finished = self.0.with(|table| {
            let finished = table.remove_finished(block);
            // Under the lock, so that whoever finds a use gone finds its block available.
            finished.iter().for_each(|it| _ = core.end_lease(it.lease));
            finished
        });
        drop(finished);
    }

    /// The fences that an access to a block must come after, if it is by this stream or the CPU.
    pub(super) fn conflicts(
        &self,
        block: Address,
        writes: bool,
        by: Option<(&Device, StreamHandle)>,
    ) -> Vec<Arc<Fence>> {
        let by = by.map(|(device, stream)| (device.ordinal(), stream.0));
        self.0.with(|table| {
            let others =
                table.uses.range(keys_of(Some(block))).filter(|(key, _)| Some(key.1) != by);
            others.filter(|(_, it)| it.writes || writes).map(|(_, it)| it.fence.clone()).collect()
        })
    }

    pub(super) fn count(&self) -> usize {
        self.0.with(|table| table.uses.len())
    }

    /// Every fence and its block, oldest first.
    pub(super) fn all(&self) -> Vec<(Address, Arc<Fence>)> {
        let of_use = |(key, it): (&Key, &Use)| (Address(key.0), it.fence.clone());
        let mut all: Vec<_> = self.0.with(|table| table.uses.iter().map(of_use).collect());
        all.sort_by_key(|(_, fence)| fence.serial);
        all
    }

    /// A lost device runs no more work, and must not cut short the wait for another.
    pub(super) fn wait_for_all(&self) -> hal::Result<()> {
        self.all().iter().try_for_each(|(_, fence)| match fence.wait() {
            Err(error) if error.kind() == ErrorKind::DeviceLost => Ok(()),
            waited => waited,
        })
    }
}
