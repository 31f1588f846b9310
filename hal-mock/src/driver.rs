//! What every call goes through: the hook, the count, faults, refusals and host waits.

use crate::model::{Context, Point, Slot, Stall, Stamp, Uses, World};
use crate::{Call, MockDevice, ViolationKind};
use pagequilt::hal::{DriverError, ErrorKind, Quirks, Result, StreamHandle};
use std::fmt::{Debug, Display};
use std::sync::{MutexGuard, PoisonError};
use std::time::Instant;

/// One call in progress, with the world locked.
pub(crate) struct Driver<'a> {
    pub(crate) world: MutexGuard<'a, World>,
    /// The calling device's context.
    pub(crate) me: usize,
    /// The call is to do nothing and report success.
    pub(crate) fails_silently: bool,
    call: Call,
}

impl MockDevice {
    /// Starts a call, unless it is to fail.
    pub(crate) fn enter(&self, call: Call) -> Result<Driver<'_>> {
        let mut driver = self.enter_unchecked(call);
        driver.admit()?;
        Ok(driver)
    }

    /// Starts a call that has an effect even if it fails.
    pub(crate) fn enter_unchecked(&self, call: Call) -> Driver<'_> {
        let hook = self.hook.read().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(hook) = hook {
            hook(call);
        }
        let mut world = self.world();
        world.contexts[self.index].calls[call as usize] += 1;
        // A signal may have run out of time since the last call.
        world.settle();
        Driver { world, me: self.index, fails_silently: false, call }
    }
}

impl Driver<'_> {
    pub(crate) fn context(&mut self) -> &mut Context {
        &mut self.world.contexts[self.me]
    }

    pub(crate) fn has(&self, quirk: Quirks) -> bool {
        self.world.settings.profile.quirks().contains(quirk)
    }

    /// Fails if the device is lost or a fault is due.
    pub(crate) fn admit(&mut self) -> Result<()> {
        let call = self.call;
        if self.context().lost {
            return Err(self.error(ErrorKind::DeviceLost));
        }
        let Some(fault) = self.context().faults.strike(call) else { return Ok(()) };
        if fault.kind == ErrorKind::DeviceLost {
            self.world.lose(self.me);
        } else if fault.silent
            && matches!(call, Call::Map | Call::Unmap)
            && self.has(Quirks::UNRELIABLE_MAP)
        {
            self.fails_silently = true;
            return Ok(());
        }
        Err(self.error(fault.kind))
    }

    /// A failure that is not the caller's fault.
    pub(crate) fn error(&self, kind: ErrorKind) -> DriverError {
        DriverError::new(kind, self.call.name(), 0)
    }

    /// Records a misuse that a driver would let through.
    pub(crate) fn report(&mut self, kind: ViolationKind, detail: impl Display) {
        let detail = format!("{}: {detail}", self.call);
        self.context().record(kind, false, detail);
    }

    /// Records a misuse, and gives the error that refuses it.
    pub(crate) fn refuse(&mut self, kind: ViolationKind, detail: impl Display) -> DriverError {
        let detail = format!("{}: {detail}", self.call);
        self.context().record(kind, true, detail);
        self.error(ErrorKind::InvalidArgument)
    }

    pub(crate) fn unknown(&mut self, handle: impl Debug) -> DriverError {
        self.refuse(ViolationKind::UnknownHandle, format_args!("{handle:?} is not live here"))
    }

    pub(crate) fn require_some(&mut self, bytes: u64) -> Result<()> {
        match bytes {
            0 => Err(self.refuse(ViolationKind::BadArgument, "no bytes")),
            _ => Ok(()),
        }
    }

    /// For something that is being given back.
    pub(crate) fn expect_unused(&mut self, uses: &Uses, what: impl Debug) {
        let unfinished = uses.outside(&self.world.host).next();
        if let Some(Stamp { slot, .. }) = unfinished {
            let detail = format_args!("nobody saw the end of stream {slot}'s work on {what:?}");
            self.report(ViolationKind::InUse, detail);
        }
    }

    /// A stream of this device, or an adopted one of a peer.
    pub(crate) fn any_stream(&mut self, stream: StreamHandle) -> Result<Slot> {
        self.context().streams.get(&stream.0).copied().ok_or_else(|| self.unknown(stream))
    }

    /// A stream on which this device can queue work.
    pub(crate) fn stream(&mut self, stream: StreamHandle) -> Result<Slot> {
        let slot = self.any_stream(stream)?;
        if self.world.streams[slot].owner != self.me {
            let detail = format_args!("{stream:?} is another GPU's, and takes no work from here");
            return Err(self.refuse(ViolationKind::BadArgument, detail));
        }
        Ok(slot)
    }

    /// The stream, for a call that cannot be captured.
    pub(crate) fn uncaptured_stream(&mut self, stream: StreamHandle) -> Result<Slot> {
        let slot = self.stream(stream)?;
        self.break_captures([slot]).map(|()| slot)
    }

    /// The same for a fence or a wait, which a peer's stream takes too.
    pub(crate) fn any_uncaptured_stream(&mut self, stream: StreamHandle) -> Result<Slot> {
        let slot = self.any_stream(stream)?;
        self.break_captures([slot]).map(|()| slot)
    }

    /// For a call that may wait for the whole device.
    pub(crate) fn forbid_any_capture(&mut self) -> Result<()> {
        self.break_captures(self.world.slots_of(self.me))
    }

    fn break_captures(&mut self, slots: impl IntoIterator<Item = Slot>) -> Result<()> {
        let mut broken = false;
        for slot in slots {
            broken |= self.world.streams[slot].break_capture();
        }
        if broken {
            self.report(ViolationKind::BrokenCapture, "called during a capture");
            return Err(self.error(ErrorKind::Capture));
        }
        Ok(())
    }

    /// Waits for a stream's work so far, and lets the host know that it has ended.
    pub(crate) fn synchronize(mut self, slot: Slot) -> Result<Self> {
        let point = self.world.mark(slot);
        self.wait_for(&point)
    }

    pub(crate) fn synchronize_device(mut self) -> Result<Self> {
        self.forbid_any_capture()?;
        let slots = self.world.slots_of(self.me);
        let points: Vec<_> = slots.into_iter().map(|slot| self.world.mark(slot)).collect();
        points.iter().try_fold(self, |driver, point| driver.wait_for(point))
    }

    pub(crate) fn wait_for(mut self, point: &Point) -> Result<Self> {
        self = self.block_until(point.slot, point.ticket)?;
        self.world.observe(point);
        Ok(self)
    }

    /// Runs a stream up to a ticket. The world is unlocked while only another thread can help.
    pub(crate) fn block_until(mut self, slot: Slot, ticket: u64) -> Result<Self> {
        let mut first_stall = None;
        while let Some(stall) = self.world.run_until(slot, ticket) {
            let now = Instant::now();
            let nap = match stall {
                Stall::Signal { deadline, .. } => deadline.saturating_duration_since(now),
                Stall::Gate => {
                    let waited = now - *first_stall.get_or_insert(now);
                    let Some(left) = self.world.settings.patience.checked_sub(waited) else {
                        self.report(ViolationKind::Deadlock, "nobody opened the gate");
                        return Err(self.error(ErrorKind::TimedOut));
                    };
                    left
                }
            };
            let progress = self.world.progress.clone();
            self.context().blocked_threads += 1;
            self.world =
                progress.wait_timeout(self.world, nap).unwrap_or_else(PoisonError::into_inner).0;
            self.context().blocked_threads -= 1;
            if self.context().lost {
                return Err(self.error(ErrorKind::DeviceLost));
            }
        }
        Ok(self)
    }
}
