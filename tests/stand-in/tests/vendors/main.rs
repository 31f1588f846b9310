//! Both HALs, opened as a program opens them.
//!
//! Each test runs in a process of its own, with the stand-in as its CUDA driver and its ROCm. With
//! `PAGEQUILT_REAL_DRIVERS=1` it uses the machine's instead: pass `--test-threads=1`, and `cuda` or
//! `hip` to choose one vendor's tests.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod cuda;
mod equal;

use libloading::Library;
use std::env::{current_exe, var_os};
use std::path::Path;
use std::process::Command;

const LIBRARIES: [&str; 2] = ["lib/libcuda.so", "lib/libamdhip64.so"];

/// Runs the calling test's body where the drivers can be found.
fn with_drivers(body: impl FnOnce()) {
    if var_os("PAGEQUILT_REAL_DRIVERS").is_some() {
        return body();
    }
    if var_os("PAGEQUILT_STAND_IN").is_some() {
        body();
        return assert_no_faults(var_os("ROCM_PATH").unwrap().as_ref());
    }
    let (program, thread) = (current_exe().unwrap(), std::thread::current());
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::create_dir(root.path().join("lib")).unwrap();
    for library in LIBRARIES {
        let built = program.with_file_name("libpagequilt_stand_in.so");
        std::fs::copy(built, root.path().join(library)).unwrap();
    }
    let output = Command::new(program)
        .args(["--exact", thread.name().unwrap()])
        .env("PAGEQUILT_STAND_IN", "cuda")
        .env("ROCM_PATH", root.path())
        .env("LD_LIBRARY_PATH", root.path().join("lib"))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

fn assert_no_faults(root: &Path) {
    for name in LIBRARIES {
        // SAFETY: this is our own library, and that is the function's type.
        let faults = unsafe {
            let library = Box::leak(Box::new(Library::new(root.join(name)).unwrap()));
            library.get::<extern "C" fn() -> usize>("stand_in_verdict").unwrap()()
        };
        assert_eq!(faults, 0, "{name}");
    }
}
