//! PyTorch's variables: what runs, what is refused, and what the user is told.

use crate::alone;
use pagequilt_runtime::{Allocator, Config, DeviceChoice, PytorchSettings};

fn read(text: &str) -> Result<Config, String> {
    PytorchSettings::read(text).text().parse::<Config>().map_err(|error| error.to_string())
}

/// PyTorch 2.11 and 2.16 accept each of these, but for the long list, whose key came with 2.15.
#[test]
fn whatever_pytorch_accepts_has_its_meaning() {
    let long_list = format!("expandable_segments_reserve_by_class:[{}]", "a:0.5,".repeat(200));
    for (written, meant) in [
        ("max_split_size_mb:512MB", "max_split_size_mb:512"),
        ("max_split_size_mb:128.0", "max_split_size_mb:128"),
        ("max_split_size_mb:+064;", "max_split_size_mb:64"),
        ("max_split_size_mb:-1", ""),
        ("max_split_size_mb,64", "max_split_size_mb:64"),
        (
            "max_split_size_mb:64:expandable_segments:False",
            "max_split_size_mb:64,expandable_segments:0",
        ),
        ("max_non_split_rounding_mb:40m", "max_non_split_rounding_mb:40"),
        ("large_segment_size_mb:9999999999", "large_segment_size_mb:1048576"),
        ("garbage_collection_threshold:0.6f", "garbage_collection_threshold:0.6"),
        ("garbage_collection_threshold:0x.8", "garbage_collection_threshold:0.5"),
        ("per_process_memory_fraction:5e-1x", "limit:50%"),
        ("roundup_power2_divisions:4.0", "roundup_power2_divisions:4"),
        ("roundup_power2_divisions:65536", "roundup_power2_divisions:32768"),
        (
            "roundup_power2_divisions:[256MB:1, 512.0:2x, >:4]",
            "roundup_power2_divisions:[256:1,512:2,>:4]",
        ),
        ("expandable_segments:False]", "expandable_segments:False"),
        ("roundup_power2_divisions:[256,2];", "roundup_power2_divisions:[256:2]"),
        (&long_list, ""),
    ] {
        assert_eq!(read(written), Ok(meant.parse().unwrap()), "{written}");
    }
}

#[test]
fn what_pagequilt_accepts_means_the_same_in_pytorchs_variable() {
    for text in [
        " ,\"Slack : 2 %\",, limit:8 GiB,",
        "garbage_collection_threshold:60%,per_process_memory_fraction:50%",
        "roundup_power2_divisions:[256:1,,>:4,],pinned_anything:[1,2],guard:1",
    ] {
        assert_eq!(read(text), Ok(text.parse().unwrap()), "{text}");
    }
}

#[test]
fn what_pytorch_refuses_is_still_an_error() {
    for (text, words) in [
        ("max_split_size_mb:MB", "`max_split_size_mb` is `mb`"),
        ("max_split_size_mb:1e3", "no less than"),
        ("max_split_size_mb=64,expandable_segments:True", "as in `max_split_size_mb:"),
        ("max_split_size_mb", "`max_split_size_mb` must be"),
        ("garbage_collection_threshold:nan", "above 0"),
        ("roundup_power2_divisions:[256:2", "such as [256:1"),
        ("roundup_power2_divisions:[256:2,512]", "such as [256:1"),
    ] {
        assert!(read(text).is_err_and(|error| error.contains(words)), "{text}: {:?}", read(text));
    }
}

fn open_twice() {
    for _ in 0..2 {
        assert_eq!(Allocator::open(DeviceChoice::Mock).unwrap().stats().limit, 80 << 30);
    }
}

#[test]
fn an_unknown_key_is_one_warning() {
    if let Some(printed) = alone(&[("PYTORCH_ALLOC_CONF", "next_years_key:True")], open_twice) {
        assert_eq!(printed.matches("PYTORCH_ALLOC_CONF: ignoring `next_years_key`").count(), 1);
    }
}

#[test]
fn a_cap_that_our_variable_hides_is_one_warning() {
    let cap = "per_process_memory_fraction:0.5";
    let variables = [("PAGEQUILT_CONF", ""), ("PYTORCH_CUDA_ALLOC_CONF", cap)];
    if let Some(printed) = alone(&variables, open_twice) {
        assert_eq!(printed.matches(&format!("`{cap}` in PYTORCH_CUDA_ALLOC_CONF")).count(), 1);
    }
}
