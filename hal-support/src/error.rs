use pagequilt::hal::{DriverError, ErrorKind, Result};

/// Why a device could not be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The vendor's library is not installed, or does not load.
    #[error("cannot load {library}: {cause}")]
    NoLibrary {
        /// The library's name or path.
        library: String,
        /// What the system's loader said.
        cause: String,
    },
    /// The library lacks a function that is needed.
    #[error("{library} has no symbol {symbol}; the driver may be too old")]
    MissingSymbol {
        /// The library's name or path.
        library: String,
        /// The function.
        symbol: &'static str,
    },
    /// The library is older than any that is supported.
    #[error("{vendor} {}.{} is too old: {}.{} or later is needed", found.0, found.1, needed.0, needed.1)]
    TooOld {
        /// `"CUDA"` or `"HIP"`.
        vendor: &'static str,
        /// The installed version, major and minor.
        found: (u32, u32),
        /// The oldest supported version.
        needed: (u32, u32),
    },
    /// The library works, but has no device with this number.
    #[error("no {vendor} device {ordinal}: the driver found {count}")]
    NoDevice {
        /// `"CUDA"` or `"HIP"`.
        vendor: &'static str,
        /// The device that was asked for.
        ordinal: usize,
        /// How many there are.
        count: usize,
    },
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
}

/// What the system's loader said, which libloading keeps as its error's source.
pub fn loader_message(error: &dyn std::error::Error) -> String {
    error.source().unwrap_or(error).to_string()
}

/// `ordinal` as the device traits spell it, if it is one of the `count` devices and below 64.
pub fn check_ordinal(
    vendor: &'static str,
    ordinal: usize,
    count: usize,
) -> std::result::Result<u8, OpenError> {
    match u8::try_from(ordinal) {
        Ok(small) if ordinal < count.min(64) => Ok(small),
        _ => Err(OpenError::NoDevice { vendor, ordinal, count }),
    }
}

/// Classifies the code that `call` returned. HIP numbers its errors as CUDA does.
#[inline]
pub fn status(call: &'static str, code: i32) -> Result<()> {
    let kind = match code {
        0 => return Ok(()),
        2 => ErrorKind::OutOfMemory,
        // A bad value, pointer, device or handle, or an object in the wrong state.
        1 | 17 | 101 | 400 | 401 => ErrorKind::InvalidArgument,
        // No peer access; not permitted; not supported.
        217 | 800 | 801 => ErrorKind::Unsupported,
        900..=908 => ErrorKind::Capture,
        // Shutdown; ECC, link and contained errors; a destroyed context; kernel faults.
        4 | 214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 => ErrorKind::DeviceLost,
        _ => ErrorKind::Other,
    };
    Err(DriverError::new(kind, call, code))
}

/// The answer of a query that fails with "not ready" while work is pending.
#[inline]
pub fn is_ready(query: Result<()>) -> Result<bool> {
    const NOT_READY: i32 = 600;
    match query {
        Err(error) if error.code() == NOT_READY => Ok(false),
        result => result.map(|()| true),
    }
}

/// The HAL's own refusal of an argument.
pub(crate) fn refused(call: &'static str) -> DriverError {
    DriverError::new(ErrorKind::InvalidArgument, call, 0)
}

/// The same failure, under the kind that the traits promise for it.
pub(crate) fn reclassify(error: DriverError, from: ErrorKind, to: ErrorKind) -> DriverError {
    if error.kind() == from { DriverError::new(to, error.call(), error.code()) } else { error }
}
