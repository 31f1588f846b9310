//! CUDA's fence for the whole context never meets a capture that the HAL can know of.

use crate::with_drivers;
use pagequilt::hal::{self, Device, ErrorKind};
use pagequilt_hal_cuda::CudaDevice;
use pagequilt_hal_cuda::cudarc::driver::result::stream::{self, StreamKind};
use pagequilt_hal_cuda::cudarc::driver::sys::{self, CUstream, CUstreamCaptureMode};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

fn fence(device: &CudaDevice) -> Result<(), ErrorKind> {
    let fence = device.device_fences().unwrap().record_device_fence();
    fence.map(|fence| device.streams().release_fence(fence)).map_err(|error| error.kind())
}

fn raw_stream(device: &CudaDevice, kind: StreamKind) -> CUstream {
    device.context().bind_to_thread().unwrap();
    stream::create(kind).unwrap()
}

/// Captures as another library would, and checks that the capture stays whole.
fn during_a_capture<T>(stream: CUstream, meanwhile: impl FnOnce() -> T) -> T {
    // SAFETY: the stream is alive, and the graph is destroyed once.
    unsafe {
        stream::begin_capture(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let result = meanwhile();
        let (template, mut graph) = (stream::end_capture(stream).unwrap(), null_mut());
        sys::cuGraphInstantiateWithFlags(&mut graph, template, 0).result().unwrap();
        sys::cuGraphExecDestroy(graph).result().unwrap();
        sys::cuGraphDestroy(template).result().unwrap();
        result
    }
}

#[test]
fn cuda_suspension_is_shared_by_all_values_of_one_gpu() {
    with_drivers(|| {
        let (ours, theirs) = (CudaDevice::open(0).unwrap(), CudaDevice::open(0).unwrap());
        theirs.device_fences().unwrap().suspend_device_fences();
        assert_eq!(fence(&ours), Err(ErrorKind::Capture));
        for ordinal in 1..CudaDevice::count().unwrap() {
            assert_eq!(fence(&CudaDevice::open(ordinal).unwrap()), Ok(()));
        }
        theirs.device_fences().unwrap().resume_device_fences();
        assert_eq!(fence(&ours), Ok(()));
    });
}

#[test]
fn cuda_fences_keep_away_from_an_undeclared_capture_on_a_lasting_stream() {
    with_drivers(|| {
        let (ours, theirs) = (CudaDevice::open(0).unwrap(), CudaDevice::open(0).unwrap());
        let raw = raw_stream(&theirs, StreamKind::NonBlocking);
        // SAFETY: the stream is destroyed after its handle is released.
        let adopted = unsafe { theirs.adopt_lasting_raw_stream(raw) }.unwrap();
        let created = theirs.raw_stream(theirs.streams().create_stream().unwrap()).unwrap();
        for stream in [raw, created] {
            assert_eq!(during_a_capture(stream, || fence(&ours)), Err(ErrorKind::Capture));
        }
        theirs.streams().release_stream(adopted).unwrap();
        // SAFETY: nothing uses the stream any more.
        unsafe { stream::destroy(raw) }.unwrap();
        assert_eq!(fence(&ours), Ok(()));
    });
}

#[test]
fn cuda_fences_never_touch_a_stream_that_its_owner_may_have_destroyed() {
    with_drivers(|| {
        let device = CudaDevice::open(0).unwrap();
        let raw = raw_stream(&device, StreamKind::NonBlocking);
        // SAFETY: the handle is not used once its stream is gone.
        unsafe { device.adopt_raw_stream(raw).map(|_| stream::destroy(raw)) }.unwrap().unwrap();
        assert_eq!(fence(&device), Ok(()));
    });
}

#[test]
fn cuda_shows_a_capture_on_an_unknown_blocking_stream_through_the_null_stream() {
    with_drivers(|| {
        let device = CudaDevice::open(0).unwrap();
        // SAFETY: the null stream is always alive.
        let null = unsafe { device.adopt_raw_stream(null_mut()) }.unwrap();
        let raw = raw_stream(&device, StreamKind::Default);
        let seen = during_a_capture(raw, || (fence(&device), device.streams().is_capturing(null)));
        assert_eq!(seen, (Err(ErrorKind::Capture), Ok(true)));
        // SAFETY: nothing uses the stream any more.
        unsafe { stream::destroy(raw) }.unwrap();
    });
}

#[test]
fn cuda_captures_survive_a_thread_that_keeps_recording_fences() {
    with_drivers(|| {
        let (ours, theirs) = (CudaDevice::open(0).unwrap(), CudaDevice::open(0).unwrap());
        // Not lasting, so that only the suspension protects its captures.
        let raw = raw_stream(&theirs, StreamKind::NonBlocking);
        // SAFETY: the handle is not used once its stream is gone.
        let stream = unsafe { theirs.adopt_raw_stream(raw) }.unwrap();
        let (graphs, done) = (theirs.graphs().unwrap(), AtomicBool::new(false));
        let capture = |_| -> hal::Result<()> {
            graphs.begin_capture(stream)?;
            let own_fence = fence(&ours);
            graphs.release_graph(graphs.end_capture(stream)?)?;
            assert_eq!(own_fence, Err(ErrorKind::Capture));
            Ok(())
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    assert!(matches!(fence(&ours), Ok(()) | Err(ErrorKind::Capture)));
                }
            });
            let captured = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                (0..500).try_for_each(capture)
            }));
            done.store(true, Ordering::Relaxed);
            assert_eq!(captured.ok(), Some(Ok(())));
        });
        // SAFETY: nothing uses the stream any more.
        unsafe { stream::destroy(raw) }.unwrap();
        assert_eq!(fence(&ours), Ok(()));
    });
}

#[test]
fn cuda_keeps_a_host_buffer_that_the_programs_own_capture_uses() {
    crate::with_installation(
        "cuda",
        |_, _| {},
        || {
            let device = CudaDevice::open(0).unwrap();
            let (host, stream) =
                (device.host_memory().unwrap(), device.streams().create_stream().unwrap());
            let at = device.plain_memory().unwrap().allocate(256).unwrap();
            let buffer = host.allocate_host(256).unwrap();
            device.context().bind_to_thread().unwrap();
            let raw = device.raw_stream(stream).unwrap();
            // SAFETY: the stream is alive, and the stand-in's template is also its graph.
            unsafe {
                stream::begin_capture(raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
                    .unwrap();
                host.save(stream, at, buffer, 0, 256).unwrap();
                let graph = stream::end_capture(raw).unwrap();
                host.free_host(buffer).unwrap();
                sys::cuGraphLaunch(graph.cast(), raw).result().expect("the buffer is still there");
            }
        },
    );
}
