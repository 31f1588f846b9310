//! From a driver's codes, and the HAL's own refusals, to the traits' errors.

use pagequilt::hal::{DriverError, ErrorKind, Result};

/// Classifies the code that `call` returned. HIP numbers its errors as CUDA does.
///
/// ```
/// use pagequilt::hal::ErrorKind::{DeviceLost, OutOfMemory};
///
/// let kind = |code| pagequilt_hal_support::status("cuMemCreate", code).map_err(|it| it.kind());
/// assert_eq!([0, 2].map(kind), [Ok(()), Err(OutOfMemory)]);
/// assert_eq!([700, 810, 911].map(kind), [Err(DeviceLost); 3]);
/// ```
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
        // The MPS server ended this client; a device outside CUDA failed.
        810 | 911 => ErrorKind::DeviceLost,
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

/// The answer of a query of a stream's capture. The null stream's fails while a stream that
/// synchronises with it is capturing. Any use of it would then break that capture, so it counts.
#[inline]
pub fn is_capturing(query: Result<bool>) -> Result<bool> {
    const CAPTURE_IMPLICIT: i32 = 906;
    match query {
        Err(error) if error.code() == CAPTURE_IMPLICIT => Ok(true),
        result => result,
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
