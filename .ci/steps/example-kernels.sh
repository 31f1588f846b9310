#!/bin/bash
# The examples' kernels compile with NVRTC, which needs no GPU.
set -euo pipefail
tools=$PWD/.tools/nvrtc
[ -d "$tools" ] || pip install --quiet --target "$tools" 'nvidia-cuda-nvrtc==13.*'
LD_LIBRARY_PATH=$tools/nvidia/cu13/lib python3 - host/runtime/examples <<'END'
import ctypes, pathlib, sys

nvrtc = ctypes.CDLL("libnvrtc.so.13")
examples = pathlib.Path(sys.argv[1])
prelude = (examples / "support/prelude.cu").read_bytes() + b"#define WIDTH 256\n"
for name in ["support/pattern.cu", "server/mlp.cu"]:
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    source = prelude + (examples / name).read_bytes()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name.encode(), 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(program, 0, None)
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != 0 or log.value:
        sys.exit(f"{name}: status {status}\n{log.value.decode()}")
    print(f"{name} compiles")
END
