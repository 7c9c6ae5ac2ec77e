#!/usr/bin/env bash
# Run the exactness and batch tests on JAX's default accelerator, then benchmark batches on it.
# The timeouts are 240 s for the tests and 210 s for the benchmark, so it ends within 8 minutes.
# It needs about 12 CPU cores, because compilation dominates the run time.
# Usage: scripts/check_accelerator.sh OUT [options of benchmark.py]
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # several processes share the device
export JAX_COMPILATION_CACHE_DIR="$1/compiled" PYTHONUNBUFFERED=1

python -c "import jax; print(jax.devices())" || exit
timeout 240 python -m pytest -n auto \
    "$root"/tests/{kernels/test_exactness,inference/test_loop}.py \
    "$root"/tests/{execution/test_batches,study/test_scores}.py
test_status=$?
timeout 210 python "$root/scripts/benchmark.py" --accelerator --parts device --out "$@" || exit
exit $test_status
