use std::fmt;

/// The rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ViolationKind {
    /// A handle that this device did not hand out, or that was given up.
    UnknownHandle,
    /// A size, alignment or range that the call does not take.
    BadArgument,
    /// Work on memory that is unmapped, freed, or past the end of its allocation.
    Unmapped,
    /// Work on a mapping to which the stream's device has no access.
    NoAccess,
    /// Memory was unmapped, released, freed or made inaccessible before the host had seen the end
    /// of the work that uses it.
    InUse,
    /// Two unordered streams used one byte, through any address, and at least one wrote it.
    Race,
    /// A queued check found other contents than it expected.
    WrongContents,
    /// A mapping over a mapping, or a second mapping of a page where the profile allows one.
    DoubleMap,
    /// Pages of two sizes in one reservation.
    MixedPageSizes,
    /// A page or a reservation was given back while it had a mapping.
    StillMapped,
    /// A call broke a graph capture.
    BrokenCapture,
    /// An imported page's descriptor was closed before access to the page was granted.
    DescriptorClosed,
    /// A host wait stood at a closed gate until the device's patience ran out.
    Deadlock,
    /// Something was never given back.
    Leak,
}

/// A misuse of the device. Running out of memory and injected faults are not misuses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule that was broken.
    pub kind: ViolationKind,
    /// Whether the call was refused and changed nothing. If not, a real driver would have let it
    /// do its harm.
    pub refused: bool,
    /// What happened, for people.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.detail)
    }
}

impl std::error::Error for Violation {}
