//! Descriptors from a HAL of the program's own, which safe code can make up.

use crate::alone;
use pagequilt_runtime::hal::{self, OsHandle, PageHandle, Sharing, Streams, VirtualMemory};
use pagequilt_runtime::mock::{MockDevice, Profile};
use pagequilt_runtime::{Address, Allocator, Device, MIB};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// The mock, but its exports give `made_up` if there is one.
struct Wrapper {
    mock: MockDevice,
    made_up: Option<i32>,
}

impl hal::Device for Wrapper {
    fn ordinal(&self) -> u8 {
        self.mock.ordinal()
    }
    fn total_bytes(&self) -> u64 {
        self.mock.total_bytes()
    }
    fn free_bytes(&self) -> hal::Result<u64> {
        self.mock.free_bytes()
    }
    fn streams(&self) -> &dyn Streams {
        &self.mock
    }
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(&self.mock)
    }
    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }
}

impl Sharing for Wrapper {
    fn export_page(&self, page: PageHandle) -> hal::Result<OsHandle> {
        self.made_up.map_or_else(|| self.mock.export_page(page), |number| Ok(OsHandle(number)))
    }
    fn import_page(&self, descriptor: OsHandle, bytes: u64) -> hal::Result<PageHandle> {
        self.mock.import_page(descriptor, bytes)
    }
}

fn block_on(made_up: Option<i32>) -> (Allocator, Address) {
    let device = Device::Other(Arc::new(Wrapper { mock: MockDevice::new(Profile::Cuda), made_up }));
    let builder = Allocator::builder().config("exportable:True".parse().unwrap());
    let allocator = builder.build(device).unwrap();
    let address = allocator.allocate(MIB, allocator.create_stream().unwrap()).unwrap().address();
    (allocator, address)
}

#[test]
fn a_descriptor_that_something_else_owns_stays_open() {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let (allocator, address) = block_on(Some(writer.as_raw_fd()));
    let (_, descriptor) = allocator.open_page_at(address).unwrap();
    assert_ne!(descriptor.as_raw_fd(), writer.as_raw_fd());
    drop(descriptor);
    writer.write_all(b"!").unwrap();
    assert_eq!(reader.read(&mut [0]).unwrap(), 1);
}

#[test]
fn a_number_that_is_no_descriptor_is_an_error() {
    for number in [-1, i32::MAX] {
        let (allocator, address) = block_on(Some(number));
        assert!(allocator.open_page_at(address).is_err());
    }
}

#[test]
fn a_wrapper_of_our_own_hal_leaks_no_descriptor() {
    alone(&[], || {
        let (allocator, address) = block_on(None);
        let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = open();
        let descriptor = allocator.open_page_at(address).unwrap();
        assert_eq!(open(), before + 1);
        drop(descriptor);
        assert_eq!(open(), before);
    });
}
