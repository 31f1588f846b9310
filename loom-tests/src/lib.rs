//! The real core on the mock, with loom's mutexes for its two locks.
//!
//! Loom runs each model under the schedules that have up to three preemptions (more with
//! `LOOM_MAX_PREEMPTIONS`). A thread can be preempted wherever it takes a lock or calls the driver.
//! Every schedule ends with the invariant checker and the mock's verdict, and a model fails unless
//! some schedule had each of the outcomes that it names.
#![cfg(test)]

mod canary;
mod device_wide;
mod frees;
mod front;
mod growable;
mod leases;
mod misses;
mod model;
mod pinned;
mod platform;
mod pools;
mod spill;
mod streams;
mod surveys;
