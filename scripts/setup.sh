#!/usr/bin/env bash
# Makes .venv with pinned versions. A ROCm torch, and an SGLang beside it, are kept and used as they are.
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=$(cat pyproject.toml setup.py scripts/constraints.txt scripts/setup.sh | sha256sum)
[[ -f .venv/.set-up && $(<.venv/.set-up) == "$stamp" ]] && exit 0

python=${PYTHON:-python3}
"$python" -m sglang_amd_layers.hardware.prerequisites python
is_rocm='import sys, torch; sys.exit(not torch.version.hip)'
for host in .venv/bin/python "$python"; do
    if "$host" -c "$is_rocm" 2>/dev/null; then
        "$host" -m sglang_amd_layers.hardware.prerequisites torch
        break
    fi
done
[[ -x .venv/bin/python ]] || "$python" -m venv .venv

if "$python" -c "$is_rocm" 2>/dev/null && ! .venv/bin/python -c "$is_rocm" 2>/dev/null; then
    # Not --system-site-packages, which misses a torch that lives in another virtual environment.
    "$python" -c 'import site, sys
for folder in sys.path:
    if folder.endswith(("site-packages", "dist-packages")):
        print(f"import site; site.addsitedir({folder!r})")' \
        >"$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/rocm-host.pth"
fi

install() { .venv/bin/python -m pip install --quiet "$@"; }
if .venv/bin/python -c "$is_rocm" 2>/dev/null; then
    echo "Keeping the ROCm torch that is installed."
    # No pins: the versions that the host's SGLang came with stay. Nothing in these extras depends on torch.
    install --editable '.[runtime,dev]'
else
    echo "$python has no ROCm torch, so this sets up for the CPU. For an AMD GPU, install one from pytorch.org," \
        "delete .venv and run this again."
    install --constraint scripts/constraints.txt torch torchvision --editable '.[runtime,dev]'
fi
for pin in sglang==1.0.1 xgrammar==0.2.9 compressed-tensors==0.18.0; do
    .venv/bin/python -m pip show --quiet "${pin%==*}" 2>/dev/null || install --no-deps "$pin"
done
# The tools that write the tests' quantized checkpoints. They stay off the environment's path, because SGLang and
# transformers act differently once they can import accelerate.
rm -rf .venv/quantizers
install --no-deps --no-compile --target .venv/quantizers accelerate==1.16.0 amd-quark==0.13 auto-round==0.16.1 \
    colorama==0.4.6 datasets==5.2.0 ml_dtypes==0.7.0 multiprocess==0.70.19 onnx==1.22.0 onnxslim==0.1.99 \
    pandas==3.1.2 protobuf==7.37.1 py-cpuinfo==9.0.0 pyarrow==27.0.0
# The oracle for embeddings, kept apart in the same way.
rm -rf .venv/embedders
install --no-deps --no-compile --target .venv/embedders cloudpickle==3.1.3 joblib==1.6.0 narwhals==2.31.0 \
    scikit-learn==1.9.1 sentence-transformers==6.3.0 threadpoolctl==3.8.0
echo "$stamp" >.venv/.set-up
