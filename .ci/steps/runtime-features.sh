#!/bin/bash
# pagequilt-runtime builds with any set of its features, and depends on nothing that is left out.
set -euo pipefail
declare -A crate_of=([cuda]=pagequilt-hal-cuda [hip]=pagequilt-hal-hip [mock]=pagequilt-hal-mock [files]=pagequilt-files)

for features in {,cuda\,}{,hip\,}{,mock\,}{,files\,} ""; do
  chosen=(--quiet --locked -p pagequilt-runtime --no-default-features --features "$features")
  cargo clippy "${chosen[@]}" -- -D warnings
  tree=$(cargo tree "${chosen[@]}" --edges normal --prefix none)
  for feature in "${!crate_of[@]}"; do
    if [[ $features != *$feature* && $tree == *"${crate_of[$feature]} "* ]]; then
      echo "${crate_of[$feature]} is built with only the features [$features]" >&2
      exit 1
    fi
  done
done
# Building this one needs ROCm, so only its way down to hip-sys is checked here.
cargo tree --quiet --locked -p pagequilt-c --features hip-link --invert hip-sys > /dev/null
echo "every set of features builds"
