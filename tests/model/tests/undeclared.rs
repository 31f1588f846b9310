//! Programs that follow PyTorch's rule: right under `all_finished`, and wrong under `finished`.

use pagequilt::config::{Backing, CrossStream};
use pagequilt_model::{CareOp, Faults, FreeBy, Op, Program, Setup, Size};

const UNREGISTERED: u8 = 3;
const STREAM_1: u8 = 4;

/// A block of stream 0 is freed under a reader that nobody declared, and then `next` happens.
fn freed_under(reader: u8, next: Op) -> Program {
    let ops = vec![
        Op::Allocate { stream: 0, size: Size::Pages(0, 0) },
        Op::UseUndeclared { block: 0, reader },
        Op::Free { block: 0, by: FreeBy::Handle },
        Op::Advance { stream: 0, steps: u8::MAX },
        next,
    ];
    Program { setup: Setup { undeclared_uses: true, ..Setup::default() }, ops, abrupt: false }
}

/// By a registered stream and by an unregistered one, before each way out of the stream.
fn programs_with_a_late_reader() -> [Program; 3] {
    let (elsewhere, trim) =
        (Op::Allocate { stream: 1, size: Size::Pages(0, 0) }, Op::Care(CareOp::Trim));
    [
        freed_under(UNREGISTERED, elsewhere),
        freed_under(UNREGISTERED, trim),
        freed_under(STREAM_1, trim),
    ]
}

/// A random program on the usual setup, with an undeclared use before each operation.
fn with_undeclared_uses(seed: u64, faults: Faults) -> Program {
    let Program { ops, abrupt, .. } = Program::from_seed(seed, faults);
    let after_a_use = |(op, n)| [Op::UseUndeclared { block: n, reader: n / 2 }, op];
    let ops = ops.into_iter().zip(0..60).flat_map(after_a_use).collect();
    Program { setup: Setup::default(), ops, abrupt }
}

#[test]
fn under_finished_memory_is_reused_or_unmapped_under_an_undeclared_reader() {
    for program in programs_with_a_late_reader() {
        let failure = program.failure().expect("the reader goes unnoticed");
        assert!(["Race", "InUse"].iter().any(|kind| failure.contains(kind)), "{failure}");
    }
}

#[test]
fn under_finished_random_programs_fail_only_for_their_undeclared_uses() {
    let mut failures = 0;
    for seed in 0..30 {
        let mut program = with_undeclared_uses(seed, Faults::Off);
        assert_eq!(program.setup.config.cross_stream, CrossStream::Finished);
        assert_eq!(program.failure(), None, "seed {seed}");
        program.setup.undeclared_uses = true;
        failures += usize::from(program.failure().is_some());
    }
    assert!(failures >= 6, "only {failures} of 30 programs fail");
}

#[test]
fn under_all_finished_a_late_reader_is_safe_on_every_backing_with_and_without_the_fence() {
    let backings =
        [Backing::Paged, Backing::Plain, Backing::Ordered, Backing::Dedicated, Backing::Custom(0)];
    for (backing, device_fence) in backings.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let random = (0..8).map(|seed| with_undeclared_uses(100 + seed, Faults::On));
        for mut program in programs_with_a_late_reader().into_iter().chain(random) {
            program.setup.follow_pytorchs_rule();
            (program.setup.config.backing, program.setup.config.device_fence) =
                (backing, device_fence);
            assert_eq!(program.failure(), None, "{}", program.clone().shrunk());
        }
    }
}
