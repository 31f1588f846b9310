//! The recorded traces, held to the project's targets for memory, moves and waits.

mod common;

use common::{number, replay};
use serde_json::Value;

const LAGS: [&str; 2] = ["idle", "step"];

fn figures(name: &str, options: &[&str]) -> Value {
    let figures = replay(&format!("traces/{name}.csv.gz"), options).json();
    assert_eq!(number(&figures, "violations"), 0);
    figures
}

#[track_caller]
fn assert_within(figures: &Value, most: f64) {
    let ratio = number(figures, "peak_reserved_bytes") as f64
        / number(figures, "peak_requested_bytes") as f64;
    assert!(ratio <= most, "{ratio} is over {most}: {figures:#}");
    assert_eq!(number(figures, "host_waits"), 0, "{figures:#}");
}

/// `ratios` has a bound for each lag, and `limit` is a multiple of the peak.
fn pages_meet(name: &str, ratios: [f64; 2], limit: f64, late_moves: f64) {
    for (lag, most) in LAGS.into_iter().zip(ratios) {
        let free = figures(name, &["--lag", lag, "--verify"]);
        assert_within(&free, most);
        assert!(free["late_moves_per_step"].as_f64().unwrap() <= late_moves, "{free:#}");

        let limit = (number(&free, "peak_requested_bytes") as f64 * limit) as u64;
        let limited = figures(name, &["--lag", lag, "--verify", "--limit", &limit.to_string()]);
        assert!(number(&limited, "peak_reserved_bytes") <= limit, "{limited:#}");
    }
}

/// `most` is what PyTorch 2.11's default allocator reserves on the trace, to three places.
fn plain_segments_meet(name: &str, most: f64) {
    for lag in LAGS {
        let figures = figures(name, &["--lag", lag, "--conf", "expandable_segments:False"]);
        assert_within(&figures, most + 0.0005);
    }
}

macro_rules! targets {
    ($($name:ident: $ratios:expr, limit $limit:expr, late moves $late:expr, plain $plain:expr;)*) => {$(
        mod $name {
            #[test]
            fn pages_meet_their_targets() {
                super::pages_meet(stringify!($name), $ratios, $limit, $late);
            }

            #[test]
            fn plain_segments_reserve_no_more_than_pytorch() {
                super::plain_segments_meet(stringify!($name), $plain);
            }
        }
    )*};
}

targets! {
    gpt2_train: [1.02, 1.02], limit 1.02, late moves 0.0, plain 1.053;
    llama_varlen: [1.02, 1.02], limit 1.02, late moves 50.0, plain 1.634;
    llm_decode: [1.02, 1.02], limit 1.02, late moves 50.0, plain 1.932;
    resnet_multiscale: [1.02, 1.02], limit 1.02, late moves 50.0, plain 1.355;
    graph_net: [1.02, 1.02], limit 1.02, late moves 50.0, plain 2.635;
    // PyTorch needs 8.408, as its segments never pass between streams.
    serve_streams: [1.04, 1.04], limit 1.05, late moves 50.0, plain 2.9995;
    prefetch_overlap: [1.05, 2.5], limit 1.05, late moves f64::INFINITY, plain 6.482;
}

#[test]
fn busy_streams_stay_tight_if_they_may_wait() {
    for lag in LAGS {
        let options = ["--lag", lag, "--verify", "--conf", "cross_stream:wait"];
        assert_within(&figures("prefetch_overlap", &options), 1.05);
    }
}

#[test]
fn verifying_changes_no_figure() {
    for name in ["prefetch_overlap", "serve_streams"] {
        let [plain, verified] = [&[][..], &["--verify"]].map(|verify| {
            let figures = figures(name, &[&["--lag", "step"], verify].concat());
            ["peak_reserved_bytes", "page_moves", "host_waits", "device_waits"]
                .map(|field| number(&figures, field))
        });
        assert_eq!(plain, verified, "{name}");
    }
}
