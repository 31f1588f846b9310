//! The command in a process with little room: for addresses, for files, or in its tables.
#![cfg(target_os = "linux")]

mod common;

use common::{Ran, number, replay, scratch, trace, under_ulimit};
use flate2::{Compression, write::GzEncoder};
use std::fs;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;

/// `start`, then about as many mebibytes of `piece`. Gzip's members can be repeated as they are.
fn gzipped(start: &[u8], piece: &[u8], mebibytes: usize) -> String {
    let member = |bytes: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let repeated = member(&piece.repeat((1 << 20) / piece.len())).repeat(mebibytes);
    let path = scratch("large.gz");
    fs::write(&path, [member(start), repeated].concat()).unwrap();
    path
}

#[test]
fn a_small_file_of_a_hundred_million_lists_is_refused_by_a_stated_limit() {
    let path = gzipped(b"\x80\x04(", b"]\x94", 200);
    let ran = Ran::of(&mut under_ulimit("-v 2000000", &["replay", &path, "--device", "mock"]));
    ran.assert_fails(2, "the limit allows, which is 256 MiB of memory");
}

#[test]
fn running_out_of_host_memory_names_the_cause() {
    let path = gzipped(b"\x80\x04\x8d\0\0\0\x40\0\0\0\0", b"x", 1024);
    let ran = Ran::of(&mut under_ulimit("-v 200000", &["replay", &path, "--device", "mock"]));
    ran.assert_fails(2, "more host memory than the process may have");
}

#[test]
fn a_job_replays_in_a_gigabyte_of_addresses() {
    let args = ["replay", "snapshots/graph_net.pickle", "--device", "mock", "--json"];
    assert_eq!(Ran::of(&mut under_ulimit("-v 1000000", &args)).json()["completed"], true);
    let args = ["compare", &trace("alloc,1,8M,0"), "--json"];
    assert_eq!(Ran::of(&mut under_ulimit("-v 1000000", &args)).json()["simulated"], true);
}

#[test]
fn tables_that_do_not_fit_the_addresses_name_the_cause() {
    let path = trace("alloc,1,8,0");
    for command in [&["replay", "--device", "mock"][..], &["compare"]] {
        let args = [command, &[&path, "--conf", "capacity_blocks:100000000"]].concat();
        Ran::of(&mut under_ulimit("-v 1000000", &args)).assert_fails(2, "ulimit -v");
    }
}

#[test]
fn a_full_table_names_the_setting_that_cures_it() {
    let path = trace(&(0..300).map(|id| format!("alloc,{id},512,0 ")).collect::<String>());
    replay(&path, &["--conf", "capacity_blocks:100"]).assert_fails(1, "capacity_blocks");
    assert_eq!(number(&replay(&path, &["--conf", "capacity_blocks:1000"]).json(), "ops"), 300);
}

/// A limit on the size of files kills the process in mid-write, as Ctrl-C does.
#[test]
fn being_killed_while_writing_keeps_the_earlier_file() {
    const GRAPH_NET: &str = "snapshots/graph_net.pickle";
    let (replay, compare) = (["replay", GRAPH_NET, "--device", "mock"], ["compare", &trace("")]);
    for (command, option, name) in [
        (&replay[..], "--snapshot", "out.pickle"),
        (&replay, "--snapshot", "out.pickle.gz"),
        (&replay, "--report", "out.html"),
        (&compare, "--report", "out.html"),
    ] {
        let path = scratch(name);
        fs::write(&path, "earlier").unwrap();
        let output = under_ulimit("-f 1", &[command, &[option, &path]].concat()).output().unwrap();
        assert!(output.status.signal().is_some(), "{output:?}");
        assert_eq!(fs::read_to_string(path).unwrap(), "earlier");
    }
}
