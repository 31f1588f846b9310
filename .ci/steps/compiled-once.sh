#!/bin/bash
# A crate that calls the allocator compiles its hits, and shares the slow path that
# pagequilt-runtime has compiled. So its own code stays small.
set -euo pipefail
most_bytes=40000
program=$PWD/.tools/compiled-once
mkdir -p "$program/src"
cp Cargo.lock "$program"
cp host/runtime/tests/data/caller.rs "$program/src/lib.rs"
cat > "$program/Cargo.toml" <<END
[package]
name = "caller"
edition = "2024"
[dependencies]
pagequilt-runtime = { path = "$PWD/host/runtime", default-features = false }
[workspace]
END

cargo rustc --quiet --release --manifest-path "$program/Cargo.toml" -- \
  -C codegen-units=1 --emit "obj=$program/caller.o"
bytes=$(size "$program/caller.o" | awk 'NR == 2 { print $1 }')
echo "a caller compiles $bytes bytes of code, of at most $most_bytes"
[ "$bytes" -gt 0 ]
[ "$bytes" -le "$most_bytes" ]
