#!/bin/sh
# install-torch.sh PYTHON: installs torch's CPU build, unless that Python has a torch already.
# On Linux, x86-64 and aarch64 alike, pip's default brings gigabytes of CUDA.
# TORCH=default leaves the choice to pip, and TORCH=cu130, say, takes that build.
set -eu
python=$1 build=${TORCH:-cpu} torch=torch==2.13.0
if [ "$build" = default ] || [ -n "${PIP_NO_INDEX:-}" ] || "$python" -m pip show torch >/dev/null 2>&1; then
    exit 0
fi
# pip finds the build only in a mirror or folder that it has been given. uv knows PyTorch's index.
"$python" -m pip install --quiet --no-cache-dir --only-binary :all: "$torch+$build" 2>/dev/null && exit 0
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
"$python" -m pip install --quiet --no-cache-dir --only-binary :all: --target "$tools" 'uv>=0.8,<1'
"$tools/bin/uv" pip install --quiet --no-cache --python "$python" --torch-backend "$build" "$torch" || {
    echo "Cannot get torch's $build build. Set TORCH=default to take pip's, with CUDA." >&2
    exit 1
}
