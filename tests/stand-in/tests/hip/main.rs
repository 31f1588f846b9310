//! The HIP HAL on the stand-in library. The checks between the traits and the driver are the CUDA
//! HAL's too.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod allocator;
mod conformance;
mod ownership;
mod releases;
mod rocm;
mod threads;
