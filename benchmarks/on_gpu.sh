#!/usr/bin/env bash
# All that needs a GPU, in one call: the tests with the conformance rules, then the benchmark.
# It needs isoeval, torch, pytest, hypothesis, onnx, timm, torchmetrics and transformers. Paddle is tested if it is there.
set -uo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-python3}"

"$python" -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'" || exit
chosen="not paddle"
"$python" -c "import paddle" 2>/dev/null && chosen=""
"$python" -m pytest -q -m gpu -k "$chosen" tests/backends/test_gpu.py tests/backends/test_accelerator_path.py
tested=$?
"$python" benchmarks/run.py gpu || exit
exit $tested
