//! Programs that follow PyTorch's rule: right under `all_finished`, and wrong under `finished`.

use pagequilt::config::CrossStream;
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
        let mut program = Program::from_seed(seed, Faults::Off);
        program.setup = Setup::default();
        let undeclared = |(&op, n)| [Op::UseUndeclared { block: n, reader: n / 2 }, op];
        program.ops = program.ops.iter().zip(0..60).flat_map(undeclared).collect();
        assert_eq!(program.setup.config.cross_stream, CrossStream::Finished);
        assert_eq!(program.failure(), None, "seed {seed}");
        program.setup.undeclared_uses = true;
        failures += usize::from(program.failure().is_some());
    }
    assert!(failures >= 6, "only {failures} of 30 programs fail");
}
