#!/bin/bash
# Each fault that is planted in the core makes a test fail.
set -euo pipefail
python3 scripts/plant-faults.py
