//! Random programs on pinned buffers. `PINNED_SEEDS=N` runs more of them.

use pagequilt_pinned_calls::{Reach, run};

#[test]
fn every_copy_moves_the_values_that_were_there_when_it_was_queued() {
    let seeds = std::env::var("PINNED_SEEDS").map_or(100, |count| count.parse().unwrap());
    let mut total = Reach::default();
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let reach = run(&[(); 1200].map(|()| random.u8(..)));
        total.busy_drops += reach.busy_drops;
        total.failures += reach.failures;
        total.refusals += reach.refusals;
        total.moves += reach.moves;
        total.reuses += reach.reuses;
    }
    let Reach { busy_drops, failures, refusals, moves, reuses } = total;
    assert!(
        [busy_drops, failures, refusals, moves, reuses].iter().all(|&count| count > seeds / 4),
        "{total:?}"
    );
}
