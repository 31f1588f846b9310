use crate::Call;
use pagequilt::hal::ErrorKind;

/// Calls that are to fail, counted from the moment of [`inject`](crate::MockDevice::inject).
///
/// `release_fence` cannot fail, and is not counted.
///
/// ```
/// use pagequilt::hal::ErrorKind;
/// use pagequilt_hal_mock::{Call, Fault};
///
/// let third_map = Fault::nth(3).of(Call::Map).with(ErrorKind::Other);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    call: Option<Call>,
    calls_to_spare: u64,
    repeats: bool,
    pub(crate) kind: ErrorKind,
    pub(crate) silent: bool,
}

impl Fault {
    /// The `k`-th call fails for want of memory. The next call is the first.
    pub fn nth(k: u64) -> Self {
        Self {
            call: None,
            calls_to_spare: k.saturating_sub(1),
            repeats: false,
            kind: ErrorKind::OutOfMemory,
            silent: false,
        }
    }

    /// The `k`-th call and all later ones fail.
    pub fn from_nth(k: u64) -> Self {
        Self { repeats: true, ..Self::nth(k) }
    }

    /// Every call fails.
    pub fn every() -> Self {
        Self::from_nth(1)
    }

    /// Counts and fails only calls of one kind.
    pub fn of(self, call: Call) -> Self {
        Self { call: Some(call), ..self }
    }

    /// Chooses the error. [`ErrorKind::DeviceLost`] is sticky.
    pub fn with(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Makes `map` and `unmap` report success when they fail, under a profile with
    /// [`UNRELIABLE_MAP`](pagequilt::hal::Quirks::UNRELIABLE_MAP). Other calls fail openly.
    ///
    /// After a silent `map`, granting access there fails and unmapping there is a violation. After
    /// a silent `unmap`, mapping there fails, and the page's memory stays with the reservation.
    pub fn silently(self) -> Self {
        Self { silent: true, ..self }
    }
}

/// The faults that await their call.
#[derive(Default)]
pub(crate) struct Faults {
    pub(crate) armed: Vec<Fault>,
    pub(crate) fired: u64,
}

impl Faults {
    /// Counts a call against every fault, and gives the first that is due.
    pub(crate) fn strike(&mut self, call: Call) -> Option<Fault> {
        let mut due = None;
        self.armed.retain_mut(|fault| {
            if fault.call.is_some_and(|only| only != call) {
                return true;
            }
            if fault.calls_to_spare > 0 {
                fault.calls_to_spare -= 1;
                return true;
            }
            due.get_or_insert(*fault);
            fault.repeats
        });
        self.fired += u64::from(due.is_some());
        due
    }
}
