//! The driver's calls and the addresses that a replay costs.

mod common;

use common::{MIB, number, replay, run, trace};

const PLAIN: &str = "expandable_segments:False";
/// Under a limit of 100 MiB, each request must first give the other's segment back.
const SWAP: &str = "alloc,1,40M,0 free,1,, alloc,2,80M,0 free,2,, step,,, ";
const APART: &str = "expandable_segments:False,max_split_size_mb:32";

#[test]
fn memory_that_is_released_and_created_again_is_counted_though_nothing_moves() {
    let path = trace(&SWAP.repeat(4));
    let options = ["--conf", APART, "--limit", "100MiB"];
    let figures = replay(&path, &options).json();
    let calls = ["allocate", "free", "map"].map(|kind| number(&figures["driver_calls"], kind));
    assert_eq!((calls, number(&figures, "page_moves")), ([8, 7, 0], 0));
    assert_eq!(figures["late_driver_calls_per_step"], 4.0);
    assert_eq!(number(&figures, "peak_address_bytes"), 80 * MIB);

    let out = run(&[&["replay", &path, "--device", "mock"], &options[..]].concat()).out;
    assert!(out.contains("8 creates, 0 maps, 0 unmaps, 7 releases; 4.0 a step"), "{out}");
}

#[test]
fn a_job_that_settles_makes_no_late_calls() {
    let path = trace(&"alloc,1,64M,0 free,1,, step,,, ".repeat(4));
    let figures = replay(&path, &["--conf", "large_page_size:2MiB", "--passes", "2"]).json();
    let calls = ["create_page", "map", "unmap", "release_page"];
    assert_eq!(calls.map(|kind| number(&figures["driver_calls"], kind)), [32, 32, 0, 0]);
    assert_eq!(figures["late_driver_calls_per_step"], 0.0);
    assert!(number(&figures, "peak_address_bytes") >= 64 * MIB);
}

#[test]
fn the_replays_own_waits_and_checks_are_not_the_allocators_calls() {
    let path = trace("alloc,1,8M,0 use,1,,1 sync,,,1 step,,,");
    let calls = &replay(&path, &["--conf", PLAIN, "--verify"]).json()["driver_calls"];
    let waits = ["wait_on_host", "wait_on_device", "record_fence"];
    assert_eq!(waits.map(|kind| number(calls, kind)), [0, 0, 0], "{calls:#}");
}

#[test]
fn a_buffer_that_grows_by_copying_takes_addresses_in_proportion() {
    let step = |n: u64| {
        let buffer = format!("alloc,{},{}M,0 free,{},,", 2 * n, 100 * n, 2 * n - 2);
        format!("{buffer} alloc,{},9M,0 step,,, ", 2 * n + 1)
    };
    let path = trace(&format!("alloc,0,1M,0 {}", (1..=200).map(step).collect::<String>()));
    let figures = replay(&path, &[]).json();
    let peak = number(&figures, "peak_requested_bytes");
    assert!(number(&figures, "peak_address_bytes") <= 16 * peak, "{figures:#}");
}
