#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pagequilt_c_calls::run(bytes);
});
