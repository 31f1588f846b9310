//! Seeded programs get the same answers from the mock as from each HAL.

use crate::with_installation;
use pagequilt_agreement::{Tally, check, check_against};
use pagequilt_hal_mock::Profile;
use std::panic::catch_unwind;

const PROGRAMS: u64 = 40;
const PROGRAM_BYTES: usize = 3000;

/// The calls that take no argument that could be wrong, or have no way to fail.
const NEVER_FAIL: [&str; 3] = ["create_stream", "describe", "release_fence"];

fn program(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; PROGRAM_BYTES];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn run_programs() -> Tally {
    let mut total = Tally::new();
    for (call, (successes, failures)) in (0..PROGRAMS).flat_map(|seed| check(&program(seed))) {
        let sum = total.entry(call).or_default();
        *sum = (sum.0 + successes, sum.1 + failures);
    }
    total
}

#[test]
fn the_mock_agrees_with_the_cuda_hal_on_every_call_taken_and_refused() {
    with_installation(
        "cuda",
        |_, _| {},
        || {
            let tally = run_programs();
            let one_sided = |(call, (successes, failures)): &(&str, (u64, u64))| {
                *successes == 0 || *failures == 0 && !NEVER_FAIL.contains(call)
            };
            assert_eq!(tally.len(), 45, "{tally:?}");
            assert_eq!(tally.into_iter().filter(one_sided).collect::<Vec<_>>(), []);
        },
    );
}

macro_rules! agrees_with_rocm {
    ($($name:ident: $release:literal,)*) => {$(
        #[test]
        fn $name() {
            with_installation($release, |_, _| {}, || assert!(run_programs()["launch"].0 > 0));
        }
    )*};
}

agrees_with_rocm! {
    the_mock_agrees_with_the_hip_hal_on_6_1: "6.1",
    the_mock_agrees_with_the_hip_hal_on_7_2: "7.2",
    the_mock_agrees_with_the_hip_hal_on_7_14: "7.14",
}

#[test]
fn a_mock_that_refuses_more_than_the_hal_is_noticed() {
    with_installation(
        "7.13",
        |_, _| {},
        || {
            let panic =
                catch_unwind(|| check_against(Some(Profile::Hip70), &program(0))).unwrap_err();
            assert!(panic.downcast_ref::<String>().unwrap().contains("the mock gave"));
        },
    );
}
