//! Living beside a program's own contexts and streams.

use crate::with_drivers;
use pagequilt::hal::{Device, DeviceSet, ErrorKind, PageFlags};
use pagequilt::{Address, MIB};
use pagequilt_hal_cuda::CudaDevice;
use pagequilt_hal_cuda::cudarc::driver::{CudaContext, result::ctx};
use std::sync::Arc;

#[test]
fn a_thread_keeps_its_context_or_its_lack_of_one() {
    with_drivers(|| {
        let use_and_drop = || {
            let before = ctx::get_current().unwrap();
            let device = CudaDevice::open(0).unwrap();
            let stream = device.streams().create_stream().unwrap();
            device.plain_memory().unwrap().allocate(MIB).unwrap();
            device.streams().release_stream(stream).unwrap();
            assert_eq!(ctx::get_current().unwrap(), before);
            drop(device);
            assert_eq!(ctx::get_current().unwrap(), before);
            before.is_some()
        };
        let last = CudaDevice::count().unwrap() - 1;
        let on_a_new_thread = move || {
            assert!(!use_and_drop());
            let _theirs = CudaContext::new(last).unwrap();
            assert!(use_and_drop());
        };
        std::thread::spawn(on_a_new_thread).join().unwrap();
    });
}

#[test]
fn a_programs_stream_is_kept_until_its_handle_is_released() {
    with_drivers(|| {
        let context = CudaContext::new(0).unwrap();
        let device = CudaDevice::from_context(context.clone()).unwrap();
        let theirs = context.new_stream().unwrap();
        let (watch, stream) = (Arc::downgrade(&theirs), device.adopt_stream(theirs).unwrap());
        device.streams().synchronize_stream(stream).unwrap();
        assert_eq!(device.cudarc_stream(stream).unwrap(), watch.upgrade().unwrap());
        device.streams().release_stream(stream).unwrap();
        assert!(watch.upgrade().is_none() && device.cudarc_stream(stream).is_err());
    });
}

#[test]
fn the_per_thread_stream_and_other_contexts_streams_are_refused() {
    with_drivers(|| {
        let device = CudaDevice::open(0).unwrap();
        let others = (1..CudaDevice::count().unwrap()).map(|it| CudaContext::new(it).unwrap());
        let foreign = others.map(|context| context.default_stream());
        for stream in foreign.chain([device.context().per_thread_stream()]) {
            assert_eq!(device.adopt_stream(stream).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
    });
}

#[test]
fn the_first_stream_can_be_created_during_a_strangers_capture() {
    with_drivers(|| {
        let (device, stranger) = (CudaDevice::open(0).unwrap(), CudaDevice::open(0).unwrap());
        let capturing = stranger.streams().create_stream().unwrap();
        stranger.graphs().unwrap().begin_capture(capturing).unwrap();
        device.streams().create_stream().unwrap();
        stranger.graphs().unwrap().end_capture(capturing).unwrap();
    });
}

#[test]
fn device_memory_is_told_from_the_hosts_and_from_nothing_even_during_a_capture() {
    with_drivers(|| {
        let (device, stranger) = (CudaDevice::open(0).unwrap(), CudaDevice::open(0).unwrap());
        let (memory, graphs) = (stranger.virtual_memory().unwrap(), stranger.graphs().unwrap());
        let plain = stranger.plain_memory().unwrap().allocate(MIB).unwrap();
        let size = memory.granularity();
        let paged = memory.reserve(3 * size).unwrap();
        for at in [paged, Address(paged.0 + size)] {
            memory.map(at, size, memory.create_page(size, PageFlags::empty()).unwrap()).unwrap();
            memory.grant_access(at, size, DeviceSet::only(0)).unwrap();
        }
        let on_the_stack = [0u8; 64];
        let stream = stranger.streams().create_stream().unwrap();
        graphs.begin_capture(stream).unwrap();
        for (at, bytes, expected) in [
            (plain.0, MIB, true),
            (paged.0 + 1, 2 * size - 1, true),
            (paged.0 + 1, 2 * size, false),
            (on_the_stack.as_ptr().addr() as u64, 64, false),
            (4096, 1, false),
            (plain.0, u64::MAX, false),
        ] {
            assert_eq!(
                device.is_device_memory(Address(at), bytes),
                Ok(expected),
                "{at:#x}+{bytes}"
            );
        }
        graphs.end_capture(stream).unwrap();
    });
}
