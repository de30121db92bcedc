#!/usr/bin/env bash
# Sets up .venv with everything that the tests use, TensorFlow, onnx-tf and a software GPU included, and runs them.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

./venv-setup.sh --with-tests --with-tensorflow --with-onnx-tf --with-old-runtime --with-mediapipe
. scripts/gpu-driver.sh
unset PYTHONDONTWRITEBYTECODE # many tests start a process
export PATH=$PWD/.venv/bin:$PATH
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -ra "$@"
