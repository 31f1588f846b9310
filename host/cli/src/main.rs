//! The `pagequilt` command.
#![deny(unsafe_code)]

mod args;
mod compare;
mod device;
mod doctor;
mod error;
mod host_memory;
mod origin;
mod progress;
mod recorded;
mod replay;
mod report;
mod settings;
mod source;
mod text;

use args::Command;
use clap::Parser;
use error::Error;
use std::process::ExitCode;

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Replay(args) => replay::command(&args),
        Command::Compare(args) => compare::command(&args),
        Command::Doctor(args) => doctor::command(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            text::warn(&error);
            error.exit_code()
        }
    }
}
