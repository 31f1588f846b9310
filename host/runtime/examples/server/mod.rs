//! The parts of the `serve` example.
#![allow(unreachable_pub, reason = "an example exports nothing")]

pub mod compare;
pub mod load;
mod memory;
pub mod model;
mod worker;
