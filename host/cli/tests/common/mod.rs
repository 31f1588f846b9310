//! Running the built command.
#![allow(dead_code, reason = "each test file uses a part")]

use serde_json::Value;
use std::process::Command;

pub(crate) const MIB: u64 = 1 << 20;
const PAGEQUILT: &str = env!("CARGO_BIN_EXE_pagequilt");

pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Self { code: output.status.code().unwrap(), out, err }
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_fails(&self, code: i32, message: &str) {
        assert!(self.code == code && self.err.contains(message), "{}: {}", self.code, self.err);
    }
}

pub(crate) fn command(args: &[&str]) -> Command {
    in_clean_root(PAGEQUILT, args)
}

/// `limit` is what the shell's `ulimit` takes.
pub(crate) fn under_ulimit(limit: &str, args: &[&str]) -> Command {
    let script = format!(r#"ulimit -c 0 && ulimit {limit} && exec "$0" "$@""#);
    in_clean_root("sh", &[&["-c", &script, PAGEQUILT], args].concat())
}

/// In the repository's root, with no settings from the environment.
fn in_clean_root(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    for prefix in ["PAGEQUILT", "PYTORCH_CUDA_ALLOC", "PYTORCH_HIP_ALLOC", "PYTORCH_ALLOC"] {
        command.env_remove(format!("{prefix}_CONF"));
    }
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).args(args);
    command
}

pub(crate) fn run(args: &[&str]) -> Ran {
    Ran::of(&mut command(args))
}

pub(crate) fn replay(file: &str, options: &[&str]) -> Ran {
    run(&[&["replay", file, "--device", "mock", "--json"], options].concat())
}

/// A path that no other test uses.
pub(crate) fn scratch(name: &str) -> String {
    let test = std::thread::current().name().unwrap().replace("::", "-");
    format!("{}/{test}-{name}", env!("CARGO_TARGET_TMPDIR"))
}

pub(crate) fn store(snapshot: &pagequilt_files::Snapshot) -> String {
    let path = scratch("in.pickle.gz");
    snapshot.save(&path).unwrap();
    path
}

/// Writes a trace whose rows are separated by spaces, and whose sizes may end in `M`.
pub(crate) fn trace(rows: &str) -> String {
    let field = |field: &str| match field.strip_suffix('M') {
        Some(mebibytes) => (mebibytes.parse::<u64>().unwrap() * MIB).to_string(),
        None => field.to_owned(),
    };
    let row = |row: &str| row.split(',').map(field).collect::<Vec<_>>().join(",") + "\n";
    let path = scratch("trace.csv");
    let rows: String = rows.split_whitespace().map(row).collect();
    std::fs::write(&path, format!("op,id,bytes,stream\n{rows}")).unwrap();
    path
}

#[track_caller]
pub(crate) fn number(json: &Value, field: &str) -> u64 {
    json[field].as_u64().unwrap_or_else(|| panic!("no {field} in {json:#}"))
}
