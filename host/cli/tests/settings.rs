//! Each key of the config string changes what the allocator does.

mod common;

use common::{MIB, Ran, command, number, replay, trace};

/// A figure of the replay, without the setting and with it.
#[track_caller]
fn effect(rows: &str, base: &str, setting: &str, field: &str) -> [u64; 2] {
    let path = trace(rows);
    [format!("{LARGE_PAGES},{base}"), format!("{LARGE_PAGES},{base},{setting}")].map(|conf| {
        number(&replay(&path, &["--lag", "step", "--verify", "--conf", &conf]).json(), field)
    })
}

#[track_caller]
fn reserved(rows: &str, base: &str, setting: &str) -> [u64; 2] {
    effect(rows, base, setting, "peak_reserved_bytes").map(|bytes| bytes / MIB)
}

/// Most traces here are too small to get large pages by default.
const LARGE_PAGES: &str = "small_pages_until:0";
const PLAIN: &str = "expandable_segments:False";
/// Leaves two free ranges that only a move can join.
const GAPS: &str =
    "alloc,1,32M,0 alloc,2,32M,0 alloc,3,32M,0 alloc,4,32M,0 free,1,, free,3,, alloc,5,64M,0";
const HANDOVER: &str = "alloc,1,64M,0 free,1,, alloc,2,64M,1";

#[test]
fn backend() {
    let rows = "alloc,1,3M,0";
    for backend in ["backend:cudaMallocAsync", "backend:hipMallocAsync"] {
        let [paged, ordered] = reserved(rows, "", backend);
        assert!(paged == 16 && ordered != paged && ordered != 20, "{paged} {ordered}");
    }
}

#[test]
fn expandable_segments() {
    assert_eq!(reserved(GAPS, "expandable_segments:True", PLAIN), [128, 192]);
}

#[test]
fn large_segment_size_mb() {
    assert_eq!(reserved("alloc,1,3M,0", PLAIN, "large_segment_size_mb:40"), [20, 40]);
    assert_eq!(reserved("alloc,1,3M,0", "", "large_segment_size_mb:40"), [16, 16]);
}

#[test]
fn max_split_size_mb() {
    assert_eq!(
        reserved("alloc,1,100M,0 free,1,, alloc,2,30M,0", PLAIN, "max_split_size_mb:64"),
        [100, 130]
    );
}

#[test]
fn max_non_split_rounding_mb() {
    let (rows, base) =
        ("alloc,1,100M,0 free,1,, alloc,2,70M,0", format!("{PLAIN},max_split_size_mb:64"));
    assert_eq!(reserved(rows, &base, "max_non_split_rounding_mb:40"), [170, 100]);
}

#[test]
fn roundup_power2_divisions() {
    assert_eq!(reserved("alloc,1,260M,0", "", "roundup_power2_divisions:4"), [272, 320]);
    assert_eq!(reserved("alloc,1,260M,0", "", "roundup_power2_divisions:[128:8,>:2]"), [272, 384]);
}

#[test]
fn garbage_collection_threshold() {
    let (rows, base) = (
        "alloc,0,1000M,0 alloc,1,50M,0 free,1,, step,,, alloc,2,60M,0",
        format!("{PLAIN},limit:2GiB"),
    );
    assert_eq!(reserved(rows, &base, "garbage_collection_threshold:0.25"), [1110, 1060]);
}

#[test]
fn per_process_memory_fraction_and_limit() {
    let path = trace("alloc,1,1000M,0");
    for (enough, short) in [
        ("per_process_memory_fraction:0.0125", "per_process_memory_fraction:0.012"),
        ("limit:1GiB", "limit:1GB"),
    ] {
        assert_eq!(replay(&path, &["--conf", enough]).code, 0);
        replay(&path, &["--conf", short]).assert_fails(1, "out of memory");
    }
}

#[test]
fn slack() {
    assert_eq!(effect(GAPS, "", "slack:unlimited", "page_moves"), [4, 0]);
}

#[test]
fn cross_stream() {
    assert_eq!(reserved(HANDOVER, "", "cross_stream:wait"), [128, 64]);
    let never = |rows| {
        number(
            &replay(&trace(rows), &["--conf", "cross_stream:never"]).json(),
            "peak_reserved_bytes",
        )
    };
    assert_eq!(never(HANDOVER), 128 * MIB);
    assert_eq!(never("alloc,1,64M,0 free,1,, step,,, alloc,2,64M,1"), 64 * MIB);
}

#[test]
fn page_sizes() {
    assert_eq!(reserved("alloc,1,100,0", "", "small_page_size:8MiB"), [2, 8]);
    assert_eq!(reserved("alloc,1,3M,0", "", "large_page_size:2MiB"), [16, 4]);
}

#[test]
fn small_pages_until() {
    assert_eq!(reserved("alloc,1,3M,0", "", "small_pages_until:64MiB"), [16, 4]);
}

#[test]
fn quantum() {
    let rows: String = (0..64).map(|id| format!("alloc,{id},1,0 ")).collect();
    assert_eq!(reserved(&rows, "", "quantum:64KiB"), [2, 4]);
}

#[test]
fn double_map() {
    assert_eq!(effect(GAPS, "", "double_map:False", "page_moves"), [4, 0]);
}

#[test]
fn guard() {
    assert_eq!(reserved("alloc,1,100,0 alloc,2,100,0", "", "guard:True"), [2, 4]);
}

#[test]
fn the_first_variable_that_is_set_is_read_and_conf_goes_on_top() {
    let path = trace("alloc,1,3M,0");
    let variables = [
        "PAGEQUILT_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_HIP_ALLOC_CONF",
        "PYTORCH_ALLOC_CONF",
    ];
    let sizes = [30, 32, 34, 36];
    for first in 0..variables.len() {
        let mut command =
            command(&["replay", &path, "--device", "mock", "--json", "--conf", PLAIN]);
        for (variable, size) in variables.into_iter().zip(sizes).skip(first) {
            command.env(variable, format!("large_segment_size_mb:{size},expandable_segments:True"));
        }
        assert_eq!(
            number(&Ran::of(&mut command).json(), "peak_reserved_bytes"),
            sizes[first] * MIB
        );
    }
    let ran = Ran::of(command(&["replay", &path]).env("PYTORCH_ALLOC_CONF", "slack:x"));
    ran.assert_fails(2, "PYTORCH_ALLOC_CONF: `slack` is `x`");
}

#[test]
fn a_key_with_no_effect_is_accepted_and_reported() {
    let ran = replay(&trace("alloc,1,8,0"), &["--conf", "pinned_use_cuda_host_register:True"]);
    assert!(
        ran.code == 0 && ran.err.contains("`pinned_use_cuda_host_register` has no effect"),
        "{}",
        ran.err
    );
}

#[test]
fn a_cap_that_our_variable_hides_is_named() {
    let path = trace("alloc,1,8,0");
    for args in [&["replay", &path, "--device", "mock"][..], &["compare", &path], &["doctor"]] {
        let cap = ("PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.5");
        let ran = Ran::of(command(args).envs([cap, ("PAGEQUILT_CONF", "slack:2%")]));
        assert!(ran.code == 0 && ran.err.contains(cap.0) && ran.err.contains(cap.1), "{}", ran.err);
    }
}

#[test]
fn what_only_pytorch_accepts_stays_out_of_the_recommendation() {
    let path = trace("alloc,1,8,0");
    let theirs = "max_split_size_mb:512MB,some_later_key:1";
    let ran = Ran::of(command(&["compare", &path, "--json"]).env("PYTORCH_ALLOC_CONF", theirs));
    assert!(ran.err.contains("some_later_key"), "{}", ran.err);
    let json = ran.json();
    let ours = json["recommended_conf"].as_str().unwrap();
    assert!(ours.contains("max_split_size_mb:512,"), "{ours}");
    assert_eq!(replay(&path, &["--conf", ours]).code, 0);
}

#[test]
fn under_all_finished_memory_waits_for_every_stream() {
    let rows = |wait| format!("alloc,0,8,2 alloc,1,64M,0 free,1,, {wait} alloc,2,64M,1");
    let all = "cross_stream:all_finished";
    let [own, every] = reserved(&rows("sync,,,0"), "", all);
    assert_eq!(every - own, 64);
}
