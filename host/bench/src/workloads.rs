//! The bundled traces, and variations on them.

use crate::Result;
use pagequilt_files::Input;
use pagequilt_files::trace::Event;
use std::path::Path;

/// The bundled traces that use one stream.
pub const ONE_STREAM: [&str; 5] =
    ["gpt2_train", "llama_varlen", "llm_decode", "resnet_multiscale", "graph_net"];

/// The bundled traces that use several.
pub const MANY_STREAMS: [&str; 2] = ["serve_streams", "prefetch_overlap"];

/// One-stream traces of other models.
pub const OTHER_JOBS: [&str; 12] = [
    "other/bert_varlen",
    "other/convnext_batches",
    "other/detect",
    "other/dlrm",
    "other/frozen_llama",
    "other/long_decode",
    "other/lstm_varlen",
    "other/moe_train",
    "other/segment",
    "other/t5_varlen",
    "other/vit_b16",
    "other/vit_train",
];

/// Filters and sorts on one stream, with a cache of results.
pub const TABLE_JOINS: &str = "other/table_joins";

/// Training with offloading, on two streams.
pub const OFFLOAD: &str = "other/offload_train";

/// The names of all the traces.
pub fn all_traces() -> impl Iterator<Item = &'static str> {
    ONE_STREAM.into_iter().chain(MANY_STREAMS).chain(OTHER_JOBS).chain([TABLE_JOINS, OFFLOAD])
}

/// Events whose slots and streams are dense indices.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// What happens.
    pub events: Vec<Event>,
    /// One more than the highest slot.
    pub slots: usize,
    /// One more than the highest stream.
    pub streams: usize,
}

impl Workload {
    /// Reads a trace file.
    pub fn open(path: &Path) -> Result<Self> {
        let Input::Trace(trace) = pagequilt_files::open(path)? else {
            return Err(format!("{} is not a trace", path.display()).into());
        };
        Ok(Self { events: trace.events().to_vec(), slots: trace.slots(), streams: trace.streams() })
    }

    /// Reads `NAME.csv.gz` from a folder.
    pub fn named(folder: &Path, name: &str) -> Result<Self> {
        Self::open(&folder.join(format!("{name}.csv.gz")))
    }

    /// The most bytes that are live at once.
    pub fn peak_bytes(&self) -> u64 {
        let (mut sizes, mut live, mut peak) = (vec![0; self.slots], 0, 0);
        for &event in &self.events {
            match event {
                Event::Alloc { slot, bytes, .. } => {
                    sizes[slot as usize] = bytes;
                    live += bytes;
                    peak = peak.max(live);
                }
                Event::Free { slot } => live -= sizes[slot as usize],
                _ => {}
            }
        }
        peak
    }

    /// The same job with every size scaled, so that it peaks at about `peak_bytes`.
    pub fn scaled_to(&self, peak_bytes: u64) -> Self {
        let factor = peak_bytes as f64 / self.peak_bytes() as f64;
        let mut scaled = self.clone();
        for event in &mut scaled.events {
            if let Event::Alloc { bytes, .. } = event {
                *bytes = (*bytes as f64 * factor).ceil() as u64;
            }
        }
        scaled
    }

    /// The same job, with `count` waits for its first stream at random places.
    pub fn with_waits(&self, seed: u64, count: usize) -> Self {
        let (mut waiting, mut random) = (self.clone(), fastrand::Rng::with_seed(seed));
        for _ in 0..count {
            waiting.events.insert(random.usize(..=self.events.len()), Event::Sync { stream: 0 });
        }
        waiting
    }
}
