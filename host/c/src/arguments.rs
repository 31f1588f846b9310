//! Checked reading and writing of what C passes.

use crate::status::{Failure, Outcome};
use pagequilt_runtime::Address;
use std::alloc::Layout;
use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::ptr::NonNull;

/// No struct will grow to this size, so a larger `struct_size` was never set.
const LARGEST_STRUCT: usize = 1 << 16;

#[inline(always)]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| null_argument(name))
}

/// Apart, so that a hit does not store the name for the message's sake.
#[cold]
fn null_argument(name: &str) -> Failure {
    Failure::argument(format_args!("`{name}` is null"))
}

#[inline(always)]
pub(crate) fn address(pointer: *const c_void) -> Address {
    Address(pointer.addr() as u64)
}

#[inline(always)]
pub(crate) fn pointer(address: Address) -> *mut c_void {
    std::ptr::without_provenance_mut(address.0 as usize)
}

pub(crate) fn unknown(name: &str, value: impl Display) -> Failure {
    Failure::argument(format_args!("{value} is not a valid `{name}`"))
}

pub(crate) fn check_flags(flags: u32, known: u32) -> Outcome {
    if flags & !known == 0 { Ok(()) } else { Err(unknown("flags", flags)) }
}

/// `text` is null, or a C string that outlives the result.
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Outcome<Option<&'a str>> {
    // SAFETY: the caller vouches for a pointer that is not null.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| Failure::argument(format_args!("`{name}` is not UTF-8")))
}

/// The `count` values at a pointer, if any array could be that long.
pub(crate) fn array<T>(first: *const T, count: usize, name: &str) -> Outcome<NonNull<[T]>> {
    let first = required(NonNull::new(first.cast_mut()), name)?;
    let too_long = |_| Failure::argument(format_args!("`{name}` cannot be {count} long"));
    Layout::array::<T>(count).map(|_| NonNull::slice_from_raw_parts(first, count)).map_err(too_long)
}

/// A `repr(C)` struct that starts with `struct_size: usize`, and may gain fields at its end.
///
/// # Safety
///
/// The layout is as described, with no padding, where a new field could not be told from none. Any
/// bytes that C can put in its fields are a valid value.
pub(crate) unsafe trait Versioned: Default {
    /// Its size in the first release, which programs that were compiled then still pass.
    const FIRST_SIZE: usize;
}

/// `value` is null, or points to as many bytes as its first field says.
unsafe fn declared_size<T: Versioned>(value: *const T, name: &str) -> Outcome<usize> {
    const { assert!(T::FIRST_SIZE <= size_of::<T>()) };
    // SAFETY: the caller vouches for a pointer that is not null.
    let size = *required(unsafe { value.cast::<usize>().as_ref() }, name)?;
    if (T::FIRST_SIZE..LARGEST_STRUCT).contains(&size) {
        return Ok(size);
    }
    Err(Failure::argument(format_args!("`{name}->struct_size` is {size}: set it to the sizeof")))
}

/// Reads a struct of any version. Fields that the caller lacks are zero; fields that this library
/// lacks must be. `from` is as for [`declared_size`].
pub(crate) unsafe fn read_versioned<T: Versioned>(from: *const T, name: &str) -> Outcome<T> {
    let mut value = T::default();
    // SAFETY: `from` has `size` bytes, no more than `value` has are copied, and any are valid.
    let newer = unsafe {
        let size = declared_size(from, name)?;
        let known = size.min(size_of::<T>());
        from.cast::<u8>().copy_to_nonoverlapping((&raw mut value).cast(), known);
        std::slice::from_raw_parts(from.cast::<u8>().add(known), size - known)
    };
    if newer.iter().any(|&byte| byte != 0) {
        return Err(Failure::argument(format_args!("`{name}` sets a field of a newer version")));
    }
    Ok(value)
}

/// Fills as much of a struct as both sides know, zeroes the rest, and leaves its `struct_size`.
/// `to` is as for [`declared_size`], and writable.
pub(crate) unsafe fn write_versioned<T: Versioned>(to: *mut T, name: &str, value: T) -> Outcome {
    // SAFETY: `to` has `size` bytes, and no more than `value` has are copied.
    unsafe {
        let size = declared_size(to, name)?;
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
        to.cast::<usize>().write(size);
    }
    Ok(())
}

/// The pointer that a caller wants passed to its callbacks.
#[derive(Clone, Copy)]
pub(crate) struct Context(*mut c_void);

// SAFETY: it is only handed back, and the header says that any thread may make the call.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}
