#!/bin/bash
# The library that runs HIP on an NVIDIA GPU still builds, with every function that the HAL calls.
set -euo pipefail
hal-hip/nvidia/build.sh .tools/hip-nvidia
