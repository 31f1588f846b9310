//! Replays the fuzzers' corpus, so that what they reached stays tested without them.

use pagequilt_model::TARGETS;
use std::fs;
use std::path::Path;

#[test]
fn every_target_passes_on_its_corpus() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/corpus");
    for (name, target) in TARGETS {
        let inputs = fs::read_dir(corpus.join(name)).unwrap();
        let paths: Vec<_> = inputs.map(|entry| entry.unwrap().path()).collect();
        assert!(!paths.is_empty(), "{name} has no corpus");
        for path in paths {
            let bytes = fs::read(&path).unwrap();
            assert!(std::panic::catch_unwind(|| target(&bytes)).is_ok(), "{path:?} fails");
        }
    }
}
