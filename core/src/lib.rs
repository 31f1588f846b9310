//! A GPU memory allocator that needs no heap and no operating system.
#![no_std]
#![forbid(unsafe_code)]

pub mod config;
pub mod hal;
mod units;

pub use config::Config;
pub use units::{Address, Bytes, GIB, KIB, MIB};
