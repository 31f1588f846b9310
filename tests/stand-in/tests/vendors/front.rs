//! The stream-ordered front under a program that calls the driver itself.

use crate::{with_drivers, with_stand_in};
use libloading::Library;
use pagequilt::{Address, MIB};
use pagequilt_hal_cuda::cudarc::driver::CudaContext;
use pagequilt_runtime::front::{Front, Vendor};
use std::ptr::without_provenance_mut;

const PER_THREAD: usize = 2;
const NON_BLOCKING: u32 = 1;
const GLOBAL_MODE: u32 = 0;
/// Filling this keeps a real GPU busy for longer than the host takes to go on.
const BYTES: u64 = 1024 * MIB;

/// Calls the function of the first name on CUDA and of the second on HIP, and expects success.
macro_rules! call {
    ($program:expr, $cuda:ident | $hip:ident ($($argument:expr => $type:ty),*)) => {{
        let name = if $program.vendor == Vendor::Cuda { stringify!($cuda) } else { stringify!($hip) };
        // SAFETY: these are the function's types, and the streams and addresses are live.
        let code = unsafe {
            $program.driver.get::<unsafe extern "C" fn($($type),*) -> i32>(name).unwrap()($($argument),*)
        };
        assert_eq!(code, 0, "{name}");
    }};
}

struct Program {
    vendor: Vendor,
    front: Front,
    driver: Library,
}

impl Program {
    /// The limit has room for one block.
    fn new(vendor: Vendor) -> Self {
        let front = Front::with_config(vendor, format!("limit:{BYTES}").parse().unwrap()).unwrap();
        let name = if vendor == Vendor::Cuda { "libcuda.so" } else { "libamdhip64.so" };
        // SAFETY: this is the driver, which the front has loaded.
        let driver = unsafe { Library::new(name).or_else(|_| Library::new(format!("{name}.1"))) };
        // SAFETY: the default stream always exists. This gives the thread a context.
        unsafe { front.synchronize(std::ptr::null_mut()) }.unwrap();
        Self { vendor, front, driver: driver.unwrap() }
    }

    fn create_stream(&self) -> usize {
        let mut stream = 0;
        call!(self, cuStreamCreate | hipStreamCreateWithFlags(&mut stream => &mut usize, NON_BLOCKING => u32));
        stream
    }

    fn destroy(&self, stream: usize) {
        call!(self, cuStreamDestroy_v2 | hipStreamDestroy(stream => usize));
    }

    fn take(&self, bytes: u64, stream: usize) -> Address {
        // SAFETY: the stream is live.
        unsafe { self.front.allocate(bytes, without_provenance_mut(stream)) }.unwrap()
    }

    fn free(&self, at: Address, stream: usize) {
        // SAFETY: the stream is live.
        unsafe { self.front.free(at, without_provenance_mut(stream)) }.unwrap();
    }

    fn fill(&self, at: Address, bytes: u64, word: u32, stream: usize) {
        call!(self, cuMemsetD32Async | hipMemsetD32Async(at.0 => u64, word => u32, bytes / 4 => u64, stream => usize));
    }

    fn copy(&self, from: u64, to: u64, on_device: bool, stream: usize) {
        let kind = if on_device { 3 } else { 2 };
        match (self.vendor, on_device) {
            (Vendor::Hip, _) => {
                call!(self, none | hipMemcpyAsync(to => u64, from => u64, 4 => u64, kind => u32, stream => usize))
            }
            (_, true) => {
                call!(self, cuMemcpyDtoDAsync_v2 | none(to => u64, from => u64, 4 => u64, stream => usize))
            }
            (_, false) => {
                call!(self, cuMemcpyDtoHAsync_v2 | none(to => u64, from => u64, 4 => u64, stream => usize))
            }
        }
    }

    fn word_at(&self, at: Address, stream: usize) -> u32 {
        let mut word = 0u32;
        self.copy(at.0, (&raw mut word).expose_provenance() as u64, false, stream);
        call!(self, cuStreamSynchronize | hipStreamSynchronize(stream => usize));
        word
    }

    /// Frees the one block with much work still queued on it.
    fn leave_work(&self, stream: usize) {
        let at = self.take(BYTES, stream);
        (0..50).for_each(|_| self.fill(at, BYTES, 1, stream));
        self.free(at, stream);
    }

    /// That work must not reach the memory's next owner.
    fn expect_own_contents(&self, stream: usize) {
        let at = self.take(BYTES, stream);
        self.fill(at, BYTES, 2, stream);
        call!(self, cuCtxSynchronize | hipDeviceSynchronize());
        assert_eq!(self.word_at(at, stream), 2);
        self.free(at, stream);
    }

    fn capture(&self, stream: usize, work: impl FnOnce()) -> usize {
        let (mut template, mut graph) = (0, 0);
        call!(self, cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream => usize, GLOBAL_MODE => u32));
        work();
        call!(self, cuStreamEndCapture | hipStreamEndCapture(stream => usize, &mut template => &mut usize));
        call!(self, cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(&mut graph => &mut usize, template => usize, 0 => u64));
        call!(self, cuGraphDestroy | hipGraphDestroy(template => usize));
        graph
    }
}

fn a_new_stream_may_have_a_destroyed_ones_handle(program: &Program) {
    for _ in 0..4 {
        let doomed = program.create_stream();
        program.leave_work(doomed);
        program.destroy(doomed);
        let successor = program.create_stream();
        program.expect_own_contents(successor);
        program.destroy(successor);
    }
    assert_eq!(program.front.trim(), Ok(BYTES));
}

fn each_thread_has_a_stream_of_its_own_that_ends_with_it(program: &Program) {
    for _ in 0..4 {
        std::thread::scope(|scope| scope.spawn(|| program.leave_work(PER_THREAD)).join().unwrap());
        program.expect_own_contents(PER_THREAD);
    }
}

fn a_block_is_freed_on_another_thread_and_stream(program: &Program) {
    let at = program.take(BYTES, PER_THREAD);
    call!(program, cuStreamSynchronize | hipStreamSynchronize(PER_THREAD => usize));
    let stream = program.create_stream();
    (0..50).for_each(|_| program.fill(at, BYTES, 1, stream));
    std::thread::scope(|scope| scope.spawn(|| program.free(at, stream)).join().unwrap());
    program.expect_own_contents(PER_THREAD);
    program.destroy(stream);
}

fn an_undeclared_capture_survives_other_work_and_replays_after_a_trim(program: &Program) {
    let other = program.create_stream();
    for stream in [PER_THREAD, other] {
        program.leave_work(stream);
        let [input, output] = [(); 2].map(|()| program.take(MIB, stream));
        program.fill(input, MIB, 7, stream);
        let graph = program.capture(stream, || {
            let scratch = program.take(64 * MIB, stream);
            program.copy(input.0, scratch.0, true, stream);
            program.free(input, stream);
            program.copy(scratch.0, output.0, true, stream);
            program.free(scratch, stream);
            let miss_and_trim = || {
                program.free(program.take(BYTES / 2, PER_THREAD), PER_THREAD);
                assert!(program.front.trim().unwrap() >= BYTES / 2);
            };
            std::thread::scope(|scope| scope.spawn(miss_and_trim).join().unwrap());
        });
        for _ in 0..2 {
            program.front.trim().unwrap();
            // More than a page has room for, so one would get the input's place if that were free.
            let rivals = [(); 32].map(|()| program.take(MIB, stream));
            rivals.into_iter().chain([output]).for_each(|at| program.fill(at, MIB, 9, stream));
            call!(program, cuGraphLaunch | hipGraphLaunch(graph => usize, stream => usize));
            assert_eq!(program.word_at(output, stream), 7);
            assert_eq!(rivals.map(|at| program.word_at(at, stream)), [9; 32]);
            rivals.into_iter().for_each(|at| program.free(at, stream));
        }
        call!(program, cuGraphExecDestroy | hipGraphExecDestroy(graph => usize));
        program.free(output, stream);
        assert_eq!(program.front.kept_for_graphs(), MIB);
        program.front.release_graph_blocks().unwrap();
    }
    program.destroy(other);
}

fn the_drivers_own_memory_goes_back_to_it(program: &Program) {
    let mut at = 0;
    call!(program, cuMemAllocAsync | hipMallocAsync(&mut at => &mut u64, MIB => u64, 0 => usize));
    program.free(Address(at), 0);
    call!(program, cuStreamSynchronize | hipStreamSynchronize(0 => usize));
}

fn the_stream_says_which_device_serves(program: &Program) {
    let Ok(second) = program.front.allocator(1) else { return eprintln!("left out: one GPU") };
    let handle = second.stream_handle(second.create_stream().unwrap()).unwrap();
    let theirs = match second.device() {
        pagequilt_runtime::Device::Cuda(device) => device.raw_stream(handle).unwrap().addr(),
        pagequilt_runtime::Device::Hip(device) => device.raw_stream(handle).unwrap().addr(),
        other => panic!("{other}"),
    };
    let at = program.take(BYTES, theirs);
    assert_eq!(second.stats().allocated_bytes.all.current, BYTES);
    // No work has used it, so the first device's stream may free it.
    program.free(at, 0);
    program.free(program.take(BYTES, theirs), theirs);
}

macro_rules! on_every_driver {
    ($($test:ident)*) => {$(
        mod $test {
            use super::*;

            #[test]
            fn cuda() {
                with_drivers(|| $test(&Program::new(Vendor::Cuda)));
            }

            #[test]
            fn hip() {
                with_stand_in("7.1", || $test(&Program::new(Vendor::Hip)));
            }

            #[test]
            fn hip_with_no_stream_ids() {
                with_stand_in("6.2", || $test(&Program::new(Vendor::Hip)));
            }
        }
    )*};
}

on_every_driver! {
    a_new_stream_may_have_a_destroyed_ones_handle
    each_thread_has_a_stream_of_its_own_that_ends_with_it
    a_block_is_freed_on_another_thread_and_stream
    an_undeclared_capture_survives_other_work_and_replays_after_a_trim
    the_drivers_own_memory_goes_back_to_it
    the_stream_says_which_device_serves
}

#[test]
fn cuda_serves_a_thread_whose_context_cudarc_has_released() {
    with_drivers(|| {
        drop(CudaContext::new(0).unwrap());
        Program::new(Vendor::Cuda).expect_own_contents(0);
    });
}

#[test]
fn cuda_does_not_restart_a_context_that_ended_under_the_front() {
    with_stand_in("cuda", || {
        let program = Program::new(Vendor::Cuda);
        let mut context = 0;
        // The allocator's reference and the thread's.
        (0..2).for_each(|_| call!(program, cuDevicePrimaryCtxRelease_v2 | none(0 => i32)));
        // SAFETY: the default stream always exists.
        let refused = unsafe { program.front.allocate(MIB, std::ptr::null_mut()) };
        assert!(refused.unwrap_err().to_string().contains("lost"));
        call!(program, cuDevicePrimaryCtxRetain | none(&mut context => &mut usize, 0 => i32));
    });
}
