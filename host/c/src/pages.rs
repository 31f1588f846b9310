//! Passing pages to other processes, as file descriptors.

use crate::arguments::{self, Versioned, array, pointer, required, write_versioned};
use crate::handles::pagequilt_allocator;
use crate::registry::{ending, fresh_number, with};
use crate::status::{Failure, Outcome, pagequilt_status};
use pagequilt_runtime::hal::OsHandle;
use pagequilt_runtime::share::{ImportId, ImportStatus, Layout};
use pagequilt_runtime::{Address, Allocator, Error};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, IntoRawFd};

/// One page, for another process to map.
#[repr(C)]
#[derive(Debug, Default)]
pub struct pagequilt_exported_page {
    /// The struct's sizeof.
    pub struct_size: usize,
    /// Where the page is mapped in this process.
    pub start: *mut c_void,
    /// Its size, which all the pages under one block share.
    pub size: u64,
    /// Names the page. The caller closes it; a program that this one executes does not inherit it.
    pub descriptor: c_int,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it is `repr(C)`, and its numbers and pointer can have any value.
unsafe impl Versioned for pagequilt_exported_page {
    const FIRST_SIZE: usize = 32;
}

/// Opens a descriptor for the page under any byte of a live block. The page stays in place while
/// the block is live, and whoever maps it can reach the other blocks in it too. Without pages, or
/// without the `exportable` setting, this is PAGEQUILT_UNSUPPORTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_export_page_at(
    allocator: pagequilt_allocator,
    address: *const c_void,
    page: *mut pagequilt_exported_page,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let (span, descriptor) = allocator.open_page_at(arguments::address(address))?;
        let found = pagequilt_exported_page {
            start: pointer(span.start),
            size: span.end.0 - span.start.0,
            descriptor: descriptor.as_raw_fd(),
            ..Default::default()
        };
        // SAFETY: the caller passes its struct.
        unsafe { write_versioned(page, "page", found) }?;
        let _now_the_callers = descriptor.into_raw_fd();
        Ok(())
    })
}

/// Maps `count` pages of `page_size` bytes side by side, in the order of their descriptors, which
/// the caller still closes. All or nothing. They count towards neither statistics nor the limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_import_pages(
    allocator: pagequilt_allocator,
    descriptors: *const c_int,
    count: usize,
    page_size: u64,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let address = required(address, "address")?;
        // SAFETY: the caller passes `count` descriptors.
        let descriptors = unsafe { array(descriptors, count, "descriptors")?.as_ref() };
        let size = page_size.saturating_mul(count as u64);
        let layout =
            Layout { pool: 0, region: Address(0), region_bytes: size, page_size, offset: 0, size };
        let import = allocator.begin_import(fresh_number(), &layout)?;
        let start = map_all(allocator, import, descriptors)
            .inspect_err(|_| _ = allocator.release_import_after(import, &[]))?;
        allocator.imports.lock().insert(start, import);
        address.write(pointer(start));
        Ok(())
    })
}

fn map_all(allocator: &Allocator, import: ImportId, descriptors: &[c_int]) -> Outcome<Address> {
    for (page, &descriptor) in (0..).zip(descriptors) {
        allocator.import_page(import, page, OsHandle(descriptor))?;
    }
    match allocator.import_status(import)? {
        ImportStatus::Ready(span) => Ok(span.address()),
        ImportStatus::Needs(_) => Err(Error::BadLayout.into()),
    }
}

/// Waits for the device, and unmaps what pagequilt_import_pages mapped at `address`. After a
/// failure, as during a capture, the pages are still mapped.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_import_release(
    allocator: pagequilt_allocator,
    address: *mut c_void,
) -> pagequilt_status {
    ending(allocator, |allocator| {
        let start = arguments::address(address);
        // Taken out first: once it is unmapped, another import may get its address.
        let import = allocator.imports.lock().remove(&start).ok_or_else(|| {
            let status = pagequilt_status::PAGEQUILT_INVALID_ADDRESS;
            Failure::new(status, format_args!("no pages were imported at {start}"))
        })?;
        let released = allocator.release_import(import);
        Ok(released.inspect_err(|_| _ = allocator.imports.lock().insert(start, import))?)
    })
}
