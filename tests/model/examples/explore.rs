//! Runs many programs, and prints a shrunk one for each different failure.
//!
//! ```text
//! explore ops|faults FIRST_SEED COUNT    random programs
//! explore ops|faults FILE…               inputs that a fuzzer saved
//! ```

use pagequilt_model::{Faults, Program};
use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;

static PLACE: Mutex<String> = Mutex::new(String::new());

/// Where it failed and why.
fn describe(program: &Program) -> Option<String> {
    let failure = program.failure()?;
    Some(format!("{}: {failure}", PLACE.lock().ok()?))
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (faults, inputs) = match arguments.split_first() {
        Some((target, inputs)) if target == "ops" => (Faults::Off, inputs),
        Some((target, inputs)) if target == "faults" => (Faults::On, inputs),
        _ => return Err("usage: explore ops|faults (FIRST_SEED COUNT | FILE…)".into()),
    };
    let numbers: Result<Vec<u64>, _> = inputs.iter().map(|input| input.parse()).collect();
    let programs: Box<dyn Iterator<Item = Program>> =
        if let Ok(&[first, count]) = numbers.as_deref() {
            Box::new((first..first + count).map(|seed| Program::from_seed(seed, faults)))
        } else {
            let files = inputs.iter().map(std::fs::read).collect::<Result<Vec<_>, _>>()?;
            Box::new(files.into_iter().map(|bytes| Program::from_bytes(&bytes, faults)))
        };
    std::panic::set_hook(Box::new(|panic| {
        if let (Ok(mut place), Some(location)) = (PLACE.lock(), panic.location()) {
            *place = location.to_string();
        }
    }));

    let (mut operations, mut failures) = (0, BTreeMap::<String, u64>::new());
    for program in programs {
        operations += program.ops.len();
        let Some(failure) = describe(&program) else { continue };
        let (place, why) = failure.split_once(": ").unwrap_or_default();
        let words = why.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
        let kind = format!("{place}: {}", words.take(5).collect::<Vec<_>>().join(" "));
        let count = failures.entry(kind).or_default();
        *count += 1;
        if *count == 1 {
            let shrunk = program.shrunk();
            println!("{:.600}\n{shrunk}", describe(&shrunk).unwrap_or(failure));
        }
    }
    failures.iter().for_each(|(kind, count)| println!("{count} × {kind}"));
    println!("{operations} operations, {} failing programs", failures.values().sum::<u64>());
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
