#!/bin/bash
# The C header is current, and the installed library runs its example and tests under valgrind.
set -euo pipefail
tools=$PWD/.tools/c
mkdir -p "$tools/driver"
command -v valgrind > /dev/null && command -v pkg-config > /dev/null ||
  { apt-get update -qq && apt-get install -qq -y valgrind pkg-config; }
[ -x "$tools/bin/cbindgen" ] || cargo install --quiet --debug --locked cbindgen@0.29.4 --root "$tools"

make --silent -C host/c header CBINDGEN="$tools/bin/cbindgen" HEADER="$tools/pagequilt.h"
diff -u host/c/include/pagequilt.h "$tools/pagequilt.h"

grep -q "absolute path" <(make --dry-run -C host/c install PREFIX=relative 2>&1)
make --silent -C host/c install PREFIX="$tools/prefix" PROFILE=dev
export PKG_CONFIG_PATH=$tools/prefix/lib/pkgconfig LD_LIBRARY_PATH=$tools/prefix/lib
read -ra flags <<< "-g -Wall -Wextra -Wpedantic -Werror $(pkg-config --cflags --libs pagequilt)"
c++ -std=c++11 -fsyntax-only -Wall -Wextra -Wpedantic -Werror -x c++ host/c/include/pagequilt.h

checked() { valgrind --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite "$@"; }
cc -std=c99 host/c/examples/serve.c "${flags[@]}" -o "$tools/serve"
checked "$tools/serve" mock
for test in interface settings callbacks pages serving spill front pinned fork; do
  cc -std=c99 "host/c/tests/$test.c" "${flags[@]}" -pthread -o "$tools/$test"
  # Valgrind runs one thread at a time, which would hide what a fork interrupts.
  if [ $test = fork ]; then "$tools/$test"; else checked "$tools/$test"; fi
done

cargo build --quiet -p pagequilt-stand-in
cp "${CARGO_TARGET_DIR:-target}/debug/libpagequilt_stand_in.so" "$tools/driver/libcuda.so"
cc -std=c99 host/c/tests/native_streams.c "${flags[@]}" -L"$tools/driver" -lcuda -o "$tools/native_streams"
PAGEQUILT_STAND_IN=cuda LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$tools/driver "$tools/native_streams"
