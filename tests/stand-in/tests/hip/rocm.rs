//! A private copy of the stand-in, so that each test has its own GPUs.

use libloading::Library;
use pagequilt::hal::{Device, DeviceSet, PageFlags, PageHandle};
use pagequilt::{Address, MIB};
use pagequilt_hal_hip::{HipDevice, OpenError};
use std::ffi::{CString, c_char, c_void};
use tempfile::NamedTempFile;

pub(crate) const PAGE: u64 = 2 * MIB;

pub(crate) struct Rocm {
    library: Library,
    file: NamedTempFile,
}

impl Rocm {
    pub(crate) fn new(release: &str) -> Self {
        let built = std::env::current_exe().unwrap().with_file_name("libpagequilt_stand_in.so");
        let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::copy(built, &file).unwrap();
        // SAFETY: this is our own library.
        let rocm = Self { library: unsafe { Library::new(file.path()) }.unwrap(), file };
        let release = CString::new(release).unwrap();
        rocm.call::<*const c_char, ()>("stand_in_start", release.as_ptr());
        rocm
    }

    pub(crate) fn try_open(&self, ordinal: usize) -> Result<HipDevice, OpenError> {
        // SAFETY: the stand-in implements HIP.
        unsafe { HipDevice::open_in(self.file.path(), ordinal) }
    }

    pub(crate) fn open(&self, ordinal: usize) -> HipDevice {
        self.try_open(ordinal).unwrap()
    }

    /// Calls one of the library's functions that takes an `A`.
    pub(crate) fn call<A, R>(&self, name: &str, argument: A) -> R {
        // SAFETY: each test names the function's own types.
        unsafe { self.library.get::<extern "C" fn(A) -> R>(name) }.unwrap()(argument)
    }

    /// Calls one of the library's functions that takes nothing.
    pub(crate) fn ask<R>(&self, name: &str) -> R {
        // SAFETY: each test names the function's own type.
        unsafe { self.library.get::<extern "C" fn() -> R>(name) }.unwrap()()
    }

    pub(crate) fn stream_id(&self, stream: *mut c_void) -> u64 {
        type GetId = extern "C" fn(*mut c_void, &mut u64) -> i32;
        // SAFETY: that is the function's type.
        let (get_id, mut id) = (unsafe { self.library.get::<GetId>("hipStreamGetId") }.unwrap(), 0);
        assert_eq!(get_id(stream, &mut id), 0);
        id
    }

    /// The violations and leaks so far, which are also printed.
    pub(crate) fn faults(&self) -> usize {
        self.ask("stand_in_verdict")
    }
}

/// A new reservation, with a new page mapped at each of its `count` places.
pub(crate) fn mapped(
    device: &HipDevice,
    count: u64,
    flags: PageFlags,
) -> (Address, Vec<PageHandle>) {
    let memory = device.virtual_memory().unwrap();
    let base = memory.reserve(count * PAGE).unwrap();
    let map = |index| {
        let page = memory.create_page(PAGE, flags).unwrap();
        memory.map(Address(base.0 + index * PAGE), PAGE, page).unwrap();
        page
    };
    let pages = (0..count).map(map).collect();
    memory.grant_access(base, count * PAGE, DeviceSet::only(device.ordinal())).unwrap();
    (base, pages)
}
