//! Tests that any device can be put through. HAL authors start at [`conformance`].

pub mod conformance;
