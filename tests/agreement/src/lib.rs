//! The mock agrees with the real HALs on what they refuse.
//!
//! Any bytes are a program of calls on two GPUs, many with stale handles, another GPU's, or ranges
//! that are slightly wrong. Each call is made on the mock, and through a real HAL on the stand-in
//! driver. The two must give the same kind of answer and the same data, and the driver must never
//! see a call that breaks its rules.
//!
//! The process needs the stand-in as `DIR/lib/libcuda.so` and `DIR/lib/libamdhip64.so`, with
//! `ROCM_PATH=DIR` and `LD_LIBRARY_PATH=DIR/lib`. `PAGEQUILT_STAND_IN=cuda` chooses the CUDA HAL,
//! and a release of ROCm that has virtual memory chooses the HIP HAL.
//!
//! Two differences are left out, as no HAL can remove them. A driver cannot tell an imported page's
//! size before it is mapped, while the mock refuses a wrong one at once. And a HAL does not see the
//! misuses that take time, such as a race, so the program waits after each piece of work.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod calls;
mod twins;

use libloading::Library;
use pagequilt::hal::{self, Device, StreamHandle};
use pagequilt_hal_cuda::CudaDevice;
use pagequilt_hal_hip::HipDevice;
use pagequilt_hal_mock::{Lag, MockDevice, Profile};
use std::collections::BTreeMap;
use twins::Twins;

/// How often each call succeeded, and how often it failed, on both sides.
pub type Tally = BTreeMap<&'static str, (u64, u64)>;

/// Runs a program.
///
/// # Panics
///
/// If the two sides disagree, the driver saw a misuse or a leak, or it is not the stand-in.
pub fn check(program: &[u8]) -> Tally {
    check_against(None, program)
}

/// [`check`], with the mock in another profile than the stand-in's, if one is given.
pub fn check_against(profile: Option<Profile>, program: &[u8]) -> Tally {
    let release = std::env::var("PAGEQUILT_STAND_IN").expect("PAGEQUILT_STAND_IN names a release");
    let library = if release == "cuda" { "libcuda.so" } else { "libamdhip64.so" };
    // SAFETY: a driver's initialisers have no preconditions.
    let library = unsafe { Library::new(library) }.expect("the stand-in is on the library path");
    // SAFETY: that is the function's type.
    let verdict = unsafe { library.get::<extern "C" fn() -> usize>("stand_in_verdict") };
    let verdict = *verdict.expect("the driver is the stand-in");

    let tally = if release == "cuda" {
        let gpus = [0, 1].map(|ordinal| CudaDevice::open(ordinal).unwrap());
        let profile = profile.unwrap_or_else(|| profile_named(gpus[0].name()));
        run(&gpus, CudaDevice::adopt_peer_stream, profile, program)
    } else {
        let gpus = [0, 1].map(|ordinal| HipDevice::open(ordinal).unwrap());
        let profile = profile.unwrap_or_else(|| profile_named(gpus[0].name()));
        run(&gpus, HipDevice::adopt_peer_stream, profile, program)
    };
    assert_eq!(verdict(), 0, "the driver saw misuses or leaks");
    tally
}

fn profile_named(device_name: &str) -> Profile {
    let named = |profile: &&Profile| device_name == format!("stand-in ({profile})");
    *Profile::ALL.iter().find(named).expect("the device is the stand-in's")
}

fn run<D: Device>(
    real: &[D; 2],
    adopt: fn(&D, StreamHandle) -> hal::Result<StreamHandle>,
    profile: Profile,
    program: &[u8],
) -> Tally {
    let mocks = MockDevice::builder(profile).lag(Lag::Manual).build_peers(2);
    let adopt = |gpu: usize, stream| adopt(&real[gpu], stream);
    let mut twins = Twins::new(&mocks, [&real[0], &real[1]], &adopt, program);
    while !twins.input.is_empty() {
        let call = twins.pick(calls::CALLS);
        call(&mut twins);
    }
    twins.finish()
}
