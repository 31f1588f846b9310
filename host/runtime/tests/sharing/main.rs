//! Memory that other devices and processes use, on the mock.
#![cfg(target_os = "linux")]

mod mapping;
mod peers;
mod rig;
