#!/bin/bash
# Programs written for the release still work: its Rust and C examples and its Python tests run against
# today's code, and no name has left. The step `pytorch` runs its PyTorch tests, and `api` and `c` make
# sure that api/ and the header are current.
set -euo pipefail
source .ci/python-tools.sh
RELEASED=$(tests/released/export.sh)
export RELEASED CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target} CARGO_TERM_QUIET=true

echo "Names"
pip install pytest
install_package
cargo build --locked -p pagequilt-cli
PATH=$CARGO_TARGET_DIR/debug:$PATH pytest --quiet -p no:cacheprovider tests/released

echo "Python"
PYTHONPATH=tests/released pytest --quiet -p no:cacheprovider -p left_out "$RELEASED"/host/python/tests/test_*.py

echo "C: programs that were compiled then, and the same compiled now"
prefix=$RELEASED/prefix
make --silent -C host/c install PREFIX="$prefix" PROFILE=dev
for headers in "$RELEASED/host/c/include" "$prefix/include"; do
  for program in examples/serve.c tests/interface.c; do
    cc -std=c99 -Wall -Werror -I"$headers" "$RELEASED/host/c/$program" -L"$prefix/lib" -lpagequilt \
      -pthread -o "$prefix/program"
    LD_LIBRARY_PATH=$prefix/lib "$prefix/program" mock > /dev/null
  done
done

echo "Rust"
cp tests/released/programs.toml "$RELEASED/Cargo.toml"
cp Cargo.lock "$RELEASED"
cd "$RELEASED"
mv host/runtime/examples .
# A folder of its own, since today's examples have the same names.
export CARGO_TARGET_DIR=$RELEASED-target
cargo build --examples
cargo test --test examples
