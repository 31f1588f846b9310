//! Buffers in cudarc's own calls.
//!
//! Each test runs in a process of its own, with the stand-in as its CUDA driver. Its streams run
//! only when waited for, and it fails the process on a race or a use after free. With
//! `PAGEQUILT_REAL_DRIVERS=1` the machine's driver is used: pass `--test-threads=1`.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod auto;
mod faults;
mod order;
mod ownership;

use pagequilt_runtime::buffer::Stream;
use pagequilt_runtime::cuda::CudaDevice;
use pagequilt_runtime::cuda::cudarc::driver::CudaContext;
use pagequilt_runtime::{Allocator, Builder};
use std::env::{current_exe, var_os};
use std::path::Path;
use std::sync::Arc;

const STREAM_SLOTS: u32 = 8;

fn allocator(settings: &str) -> Arc<Allocator> {
    let device = CudaDevice::from_context(CudaContext::new(0).unwrap()).unwrap();
    let mut capacity = Builder::default_capacity();
    capacity.streams = STREAM_SLOTS;
    let builder = Allocator::builder().config(settings.parse().unwrap()).capacity(capacity);
    Arc::new(builder.build(device).unwrap())
}

/// Runs the calling test's body with two streams of one allocator.
fn with_streams(body: impl FnOnce(&Stream, &Stream)) {
    if var_os("PAGEQUILT_REAL_DRIVERS").or(var_os("PAGEQUILT_STAND_IN")).is_some() {
        let allocator = allocator("");
        body(&Stream::new(&allocator).unwrap(), &Stream::new(&allocator).unwrap());
        assert_eq!(allocator.stats().allocation.all.current, 0);
        return allocator.check().unwrap();
    }
    rerun_on_stand_in("cuda");
}

fn rerun_on_stand_in(release: &str) {
    let stand_in = current_exe().unwrap().with_file_name("libpagequilt_stand_in.so");
    rerun_with_driver(&stand_in, release);
}

/// Runs the calling test in a process of its own, with this file as its CUDA driver.
fn rerun_with_driver(driver: &Path, release: &str) {
    let libraries = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(driver, libraries.path().join("libcuda.so")).unwrap();
    let mut child = std::process::Command::new(current_exe().unwrap());
    child.env("PAGEQUILT_STAND_IN", release).env("LD_LIBRARY_PATH", libraries.path());
    let output = child.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.contains(" 1 passed"), "{}: {text}", output.status);
}
