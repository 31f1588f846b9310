//! Allocating, viewing and freeing, beside the program's own contexts and streams.

use crate::{allocator, with_streams};
use pagequilt_runtime::buffer::Stream;
use pagequilt_runtime::config::Backing;
use pagequilt_runtime::cuda::CudaDevice;
use pagequilt_runtime::cuda::cudarc::driver::result::ctx;
use pagequilt_runtime::hal::{Device, ErrorKind, StreamHandle};
use pagequilt_runtime::{
    Address, Allocator, CustomBacking, DeviceChoice, Error, PoolOptions, Tag, Wait,
};
use std::ops::Bound;
use std::sync::Arc;

#[test]
fn views_reach_their_values_and_no_others() {
    with_streams(|stream, _| {
        let mut buffer = stream.clone_htod(&[1u16, 2, 3, 4, 5]).unwrap();
        stream
            .memcpy_htod(&[9], &mut buffer.slice_mut(2..).unwrap().slice_mut(1..=1).unwrap())
            .unwrap();
        assert_eq!(stream.clone_dtoh(&buffer.slice(1..).unwrap()).unwrap(), [2, 3, 9, 5]);
        assert!(buffer.slice(5..).unwrap().is_empty());

        let past = Error::OutOfBounds { offset: 8, size: 4, available: 10 };
        assert_eq!(buffer.slice(4..6).unwrap_err(), past);
        assert!(buffer.slice(..2).unwrap().slice(..3).is_err());
        assert!(buffer.slice((Bound::Included(3), Bound::Excluded(2))).is_err());
        assert!(buffer.slice(6..).is_err() && buffer.slice_mut(..=usize::MAX).is_err());
    });
}

#[test]
fn a_buffer_cannot_be_freed_by_its_address() {
    with_streams(|stream, _| {
        let (allocator, buffer) = (stream.allocator(), stream.clone_htod(&[3u8; 2]).unwrap());
        assert!(allocator.free_address(buffer.address()).is_err());
        assert!(allocator.block_at(buffer.address()).is_err());
        assert_eq!(buffer.free(), Ok(()));
    });
}

#[test]
fn reused_memory_is_zeroed_on_request() {
    with_streams(|stream, _| {
        let address = stream.clone_htod(&[0xffu8; 7]).unwrap().address();
        let zeros = stream.alloc_zeros::<u8>(7).unwrap();
        assert_eq!((zeros.address(), stream.clone_dtoh(&zeros).unwrap()), (address, vec![0; 7]));
    });
}

/// Memory that the allocator's own HAL has not handed out.
struct Elsewhere(CudaDevice);

impl CustomBacking for Elsewhere {
    fn allocate(&self, bytes: u64, _: Option<StreamHandle>) -> Option<Address> {
        self.0.plain_memory()?.allocate(bytes).ok()
    }

    fn free(&self, at: Address, bytes: u64) {
        self.0.plain_memory().unwrap().free(at, bytes).unwrap();
    }
}

#[test]
fn a_custom_pools_buffer_can_be_zeroed() {
    with_streams(|stream, _| {
        let (allocator, backing) = (stream.allocator(), Elsewhere(CudaDevice::open(0).unwrap()));
        let pool = allocator.create_custom_pool(backing, PoolOptions::default()).unwrap();
        allocator.begin_route(pool, Some(stream.id())).unwrap();
        stream.clone_htod(&[0xffu8; 7]).unwrap();
        assert_eq!(stream.clone_dtoh(&stream.alloc_zeros::<u8>(7).unwrap()).unwrap(), [0; 7]);
    });
}

/// Hands out one address, whatever is there.
struct MadeUp(Address);

impl CustomBacking for MadeUp {
    fn allocate(&self, _: u64, _: Option<StreamHandle>) -> Option<Address> {
        Some(self.0)
    }

    fn free(&self, _: Address, _: u64) {}
}

#[test]
fn safe_code_cannot_have_host_memory_written_through_a_pool() {
    with_streams(|stream, _| {
        let (allocator, host) = (stream.allocator(), vec![7u8; 4 << 20]);
        let base = Address(host.as_ptr().addr().next_multiple_of(4096) as u64);
        let arena = PoolOptions::default().backing(Backing::Arena { base, bytes: 1 << 20 });
        let custom = MadeUp(Address(base.0 + (1 << 20)));
        let source = stream.clone_htod(&[1u8; 64]).unwrap();
        for pool in [
            allocator.create_pool(arena),
            allocator.create_custom_pool(custom, PoolOptions::default()),
        ] {
            let _route = allocator.scoped_route(pool.unwrap(), Some(stream.id())).unwrap();
            for buffer in
                [stream.alloc_zeros(64), stream.clone_htod(&[1; 64]), stream.clone_dtod(&source)]
            {
                assert!(buffer.unwrap_err().to_string().contains("not a GPU's memory"));
            }
        }
    });
}

#[test]
fn empty_buffers_work_and_impossible_ones_are_errors() {
    with_streams(|stream, _| {
        assert!(stream.alloc_zeros::<f32>(0).unwrap().is_empty());
        for len in [usize::MAX, usize::MAX / 8 + 2] {
            assert!(matches!(stream.alloc_zeros::<u64>(len), Err(Error::OutOfMemory(_))));
        }
    });
}

#[test]
fn a_request_takes_options() {
    with_streams(|stream, _| {
        let tag = Tag::new("logits");
        // SAFETY: the values are never read, and only options are added.
        let alloc =
            |wait| unsafe { stream.alloc_with::<f32>(9, |it| it.waiting(wait).tagged(tag)) };
        assert_eq!(alloc(Wait::CachedOnly).unwrap_err(), Error::WouldBlock);
        let buffer = alloc(Wait::Anything).unwrap();
        assert_eq!(stream.allocator().lookup(buffer.address()).unwrap().tag, tag);
    });
}

#[test]
fn a_thread_with_no_context_can_do_everything_and_still_has_none() {
    with_streams(|own, _| {
        let (allocator, theirs) = (own.allocator().clone(), own.context().new_stream().unwrap());
        let (watch, buffer) = (Arc::downgrade(&theirs), own.clone_htod(&[1u32; 4]).unwrap());
        let elsewhere = std::thread::spawn(move || {
            let stream = Stream::adopt(&allocator, theirs).unwrap();
            stream.clone_dtod(&buffer.on(&stream).unwrap()).unwrap();
            stream.clone_htod(&[1u32; 4]).unwrap();
            stream.alloc_zeros::<u32>(4).unwrap();
            drop((buffer, stream));
            allocator.synchronize().unwrap();
            assert_eq!(ctx::get_current().unwrap(), None);
        });
        elsewhere.join().unwrap();
        assert!(watch.upgrade().is_none());
    });
}

#[test]
fn a_buffer_keeps_its_stream_and_its_allocator() {
    with_streams(|_, _| {
        let buffer = Stream::new(&allocator("")).unwrap().clone_htod(&[3u8; 2]).unwrap();
        let watch = Arc::downgrade(buffer.stream().allocator());
        assert_eq!(buffer.stream().clone_dtoh(&buffer).unwrap(), [3; 2]);
        drop(buffer);
        assert!(watch.upgrade().is_none());
    });
}

#[test]
fn a_raw_stream_is_used_and_not_destroyed() {
    with_streams(|own, _| {
        let theirs = own.context().new_stream().unwrap();
        for raw in [theirs.cu_stream(), std::ptr::null_mut()] {
            // SAFETY: both streams are the context's, and outlive the wrapper and its buffer.
            let stream = unsafe { Stream::adopt_raw(own.allocator(), raw) }.unwrap();
            assert_eq!(stream.clone_dtoh(&stream.clone_htod(&[5u8]).unwrap()).unwrap(), [5]);
        }
        theirs.synchronize().unwrap();
    });
}

#[test]
fn guard_modes_finding_comes_from_free_or_else_from_the_next_call() {
    with_streams(|_, _| {
        let stream = Stream::new(&allocator("guard:True")).unwrap();
        let overrun = || {
            let (allocator, buffer) = (stream.allocator(), stream.alloc_zeros::<u32>(3).unwrap());
            let (handle, end) = (allocator.stream_handle(stream.id()), buffer.address().0 + 12);
            allocator
                .device()
                .transfer()
                .unwrap()
                .fill(handle.unwrap(), Address(end), 4, 0)
                .unwrap();
            buffer
        };
        assert!(matches!(overrun().free(), Err(Error::Overrun { .. })));
        stream.synchronize().unwrap();
        drop(overrun());
        stream.synchronize().unwrap_err();

        // The finding is not a sticky error, even if the allocator is the one to meet it.
        drop(overrun());
        assert!(matches!(stream.allocator().create_stream(), Err(Error::Driver(_))));
        stream.allocator().create_stream().unwrap();
    });
}

#[test]
fn a_device_that_is_not_cuda_is_refused() {
    let error = Stream::new(&Arc::new(Allocator::open(DeviceChoice::Mock).unwrap())).unwrap_err();
    assert!(matches!(error, Error::Driver(error) if error.kind() == ErrorKind::Unsupported));
}
