"""Writes one small snapshot under each pickle protocol, with Python's own pickler."""

import pickle
from pathlib import Path

FRAMES = [{"name": "forward", "filename": "modèle.py", "line": 300}]
BASE = 1 << 47


def entry(action: str, offset: int, size: int) -> dict[str, object]:
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0, "frames": FRAMES}


SNAPSHOT = {
    "segments": [
        {
            "device": 1,
            "address": BASE,
            "total_size": 8192,
            "segment_pool_id": (0, 3),
            "blocks": [
                {
                    "size": 1024,
                    "requested_size": 1000,
                    "state": "active_allocated",
                    "frames": FRAMES,
                },
                {"size": 7168, "requested_size": 0, "state": "inactive"},
            ],
        }
    ],
    # Device 1's history starts with two blocks live: one is freed in it, and one never is.
    "device_traces": [
        [entry("alloc", 0, 1)],
        [
            entry("segment_alloc", 8192, 70000),
            entry("alloc", 8192, 70000),
            entry("free_requested", 1024, 2000),
            entry("snapshot", 0, 0),
            {"action": "oom", "device_free": 5, "size": 1 << 40, "stream": 0},
            entry("free_completed", 1024, 2000),
            entry("free_requested", 8192, 70000),
            entry("free_completed", 8192, 70000),
            entry("segment_free", 8192, 70000),
        ],
    ],
    "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": "a:b", "split": -1, "gc": 0.5, "x": None},
}

for protocol in range(2, 6):
    Path(__file__).with_name(f"protocol{protocol}.pickle").write_bytes(
        pickle.dumps(SNAPSHOT, protocol)
    )
