//! Every example checks its own result on the mock. `cargo test` builds them, unless it is given
//! `--test`.

use std::process::{Command, Output};

fn run(example: &str, arguments: &[&str]) -> Output {
    let path = std::env::current_exe().unwrap().with_file_name("../examples").join(example);
    let output = Command::new(&path).args(arguments).env("PAGEQUILT_CONF", "").output();
    output.unwrap_or_else(|error| panic!("{path:?}: {error}; run `cargo build --examples`"))
}

fn passes(example: &str, arguments: &[&str]) {
    let output = run(example, &[&["--device", "mock"], arguments].concat());
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("ok     the mock saw no violation"), "{text}");
}

#[test]
fn serve_keeps_every_tensor_intact() {
    passes("serve", &["--requests", "40"]);
}

#[test]
fn a_graph_replays_after_churn_trim_and_pause() {
    passes("graphs", &[]);
}

#[test]
fn weights_sleep_and_wake() {
    passes("sleep_wake", &[]);
}

#[test]
fn four_thousand_buffers_grow_in_place() {
    passes("kv_cache", &[]);
}

#[test]
fn guard_mode_catches_what_is_silent_without_it() {
    passes("guard", &[]);
}

#[test]
fn the_soak_finds_no_wrong_word() {
    passes("soak", &["--seconds", "1"]);
}

#[test]
fn the_core_runs_on_static_tables() {
    passes("static_tables", &[]);
}

#[test]
fn an_example_that_cannot_finish_says_so_and_fails() {
    let output = run("sleep_wake", &["--device", "mock", "--size", "100GiB"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("FAILED stopped early: out of"));
}
