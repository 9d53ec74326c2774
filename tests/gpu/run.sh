#!/usr/bin/env bash
# The tests that need a GPU, then the benchmarks on it. It uses $PYTHON (python3 by default) and this
# checkout as they are: it installs nothing, needs no network, and ends within five minutes.
set -u
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 TESTS_ON_GPU=1

"$python" - <<'CHECK' || exit 1
import importlib.util
import sys

try:
    import torch
except ImportError:
    sys.exit(f"error: {sys.executable} has no torch; set PYTHON to one with a CUDA build of torch 2.11 or later")
if not torch.cuda.is_available():
    sys.exit(f"error: these tests need a GPU, and torch {torch.__version__} finds none; `make test` needs no GPU")
if torch.__version__ < "2.11":
    sys.exit(f"error: these tests need torch 2.11 or later, not {torch.__version__}")
needed = "anyio msgspec psutil rich typer xxhash safetensors cupy nccl hypothesis pytest pytest_timeout xdist"
if missing := [name for name in needed.split() if importlib.util.find_spec(name) is None]:
    extra = f"cu{torch.version.cuda.partition('.')[0]}"
    sys.exit(
        f"error: cannot import {', '.join(missing)}; run "
        f"pip install '.[{extra}]' safetensors hypothesis pytest pytest-timeout pytest-xdist"
    )
print(f"torch {torch.__version__} on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
CHECK

failed=()
step() { # seconds, name, arguments for Python
    echo "== $2"
    timeout --signal=INT --kill-after=8 "$1" "$python" "${@:3}" || failed+=("$2")
}
chosen="test"
for pair in ucx:ucxx nixl:nixl_cu12,nixl_cu13; do
    found="import importlib.util as u, sys; sys.exit(not any(map(u.find_spec, '${pair#*:}'.split(','))))"
    if ! "$python" -c "$found"; then
        echo "${pair%:*} is not installed, so it is NOT tested"
        chosen+=" and not ${pair%:*}"
    fi
done

step 150 "tests" -m pytest -m gpu -k "$chosen" -n 12 --dist worksteal --timeout 90 \
    --ignore tests/gpu/test_placement.py \
    tests/gpu tests/transport/backends/test_conformance.py tests/rl_bridge/tools/inspect/test_verify.py
step 30 "a test that fills the GPU" -m pytest -m gpu tests/gpu/test_placement.py
step 90 "benchmarks" -m bench.gpu --any-speed

if ((${#failed[@]})); then
    printf 'failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
