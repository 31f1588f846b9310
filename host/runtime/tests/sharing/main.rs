//! Memory that other devices and processes use, on the mock.
#![cfg(target_os = "linux")]

mod container;
mod groups;
mod lending;
mod mapping;
mod messages;
mod peers;
mod rig;
mod symmetric;
