#![no_main]

use pagequilt_model::{Faults, fuzz};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| fuzz(bytes, Faults::On));
