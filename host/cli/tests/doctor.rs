//! `pagequilt doctor`.

mod common;

use common::{Ran, command, run};

#[test]
fn each_driver_is_listed_whether_or_not_it_loads() {
    let ran = run(&["doctor"]);
    assert!(
        ran.code == 0 && ran.out.contains("CUDA driver: ") && ran.out.contains("HIP driver: "),
        "{}",
        ran.out
    );
}

#[test]
fn the_backing_follows_the_settings() {
    for (conf, backing) in [
        ("", "paged, since"),
        ("expandable_segments:False", "plain, since"),
        ("backend:hipMallocAsync", "ordered, since"),
    ] {
        let ran = Ran::of(command(&["doctor", "--device", "mock"]).env("PAGEQUILT_CONF", conf));
        assert!(ran.out.contains(backing), "{}", ran.out);
        assert_eq!(run(&["doctor", "--device", "mock", "--conf", conf]).out, ran.out);
    }
}

#[test]
fn testing_runs_every_case_and_times_the_calls() {
    let ran = run(&["doctor", "--test", "--device", "mock"]);
    assert!(ran.code == 0 && ran.out.ends_with(" 0 failed\n"), "{}", ran.out);
    assert!(pagequilt_conformance::cases().all(|case| ran.out.contains(case.name())));
    assert!(ran.out.lines().any(|line| line.contains("grant_access") && line.ends_with(" µs")));
}

#[test]
fn a_missing_device_that_was_asked_for_is_an_error() {
    run(&["doctor", "--test", "--device", "hip:64"]).assert_fails(2, "cannot open hip:64");
}

#[test]
#[cfg(target_os = "linux")]
fn a_broken_driver_is_never_passed_over_for_the_mock() {
    let folder = common::scratch("drivers");
    std::fs::create_dir_all(&folder).unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(format!("{folder}/{name}"), "half of a download").unwrap();
    }
    let run = |args: &[&str]| Ran::of(command(args).env("LD_LIBRARY_PATH", &folder));
    let path = common::trace("alloc,1,8,0");
    let ran = run(&["replay", &path]);
    ran.assert_fails(2, "libcuda.so");
    assert!(ran.out.is_empty() && ran.err.contains("--device mock"), "{}", ran.err);
    assert_eq!(run(&["replay", &path, "--device", "mock"]).code, 0);
    assert_eq!(run(&["compare", &path]).code, 0);
    assert!(run(&["doctor"]).out.contains("A driver is there, but does not work."));
}
