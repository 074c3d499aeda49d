#!/usr/bin/env bash
# All that needs a GPU, in one call: the tests with the conformance rules, then the benchmark.
# It needs isoeval, torch, triton, pytest, hypothesis, onnx, timm, torchmetrics and transformers. Paddle, and JAX with
# Flax, are tested if they are there.
set -uo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-python3}"

"$python" -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'" || exit
chosen="test"
"$python" -c "import paddle" 2>/dev/null || chosen+=" and not paddle"
"$python" -c "import flax, jax; assert jax.default_backend() == 'gpu'" 2>/dev/null || chosen+=" and not jax"
"$python" -m pytest -q -m gpu -k "$chosen" tests/backends/test_*.py
tested=$?
"$python" benchmarks/run.py gpu || exit
exit $tested
