//! An allocator in its process: the environment, limits, descriptors, forks and callbacks.
#![cfg(target_os = "linux")]

mod callbacks;
mod foreign_hal;
mod fork;
mod pytorch_settings;
mod tables;

use pagequilt_runtime::mock::{MockDevice, Profile};
use pagequilt_runtime::{Allocator, StreamId};
use std::process::Command;

fn open(settings: &str) -> (Allocator, StreamId, MockDevice) {
    let mock = MockDevice::new(Profile::Cuda);
    let allocator = Allocator::builder().config(settings.parse().unwrap()).build(mock.clone());
    let allocator = allocator.unwrap();
    let stream = allocator.create_stream().unwrap();
    (allocator, stream, mock)
}

/// Runs the calling test's body in a process of its own, which has only these variables. Returns
/// that process's standard error; inside it, `None`.
fn alone(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    const MARK: &str = "PAGEQUILT_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        body();
        return None;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.env_clear().env(MARK, "1").envs(variables.iter().copied());
    let output = child.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success() && out.contains(" 1 passed"), "{}: {out}{err}", output.status);
    Some(err)
}
