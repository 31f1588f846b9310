//! Prints a digest of every address and driver call of each program. A change to the core that
//! should not change its behaviour leaves the output as it was.
//!
//! ```text
//! digest [--full] ops|faults FIRST_SEED COUNT    random programs
//! digest [--full] ops|faults FILE…               inputs that a fuzzer saved
//! ```
//!
//! `--full` prints the journals themselves, to find where two runs part.

use pagequilt_model::{Entry, inputs};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    let full = arguments.extract_if(.., |argument| argument == "--full").count() > 0;
    let mut out = std::io::stdout().lock();
    for (name, program) in inputs::programs(&arguments)? {
        let Ok(journal) = std::panic::catch_unwind(|| program.journal()) else {
            writeln!(out, "{name}: fails")?;
            continue;
        };
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(&journal);
        writeln!(out, "{name}: {digest:016x}, {} entries", journal.len())?;
        if full {
            for entry in journal {
                match entry {
                    Entry::Op(index) => writeln!(out, "  {:?}", program.ops[index])?,
                    entry => writeln!(out, "    {entry:x?}")?,
                }
            }
        }
    }
    Ok(())
}
