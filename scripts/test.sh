#!/usr/bin/env bash
# Sets up .venv and runs the tests. Other arguments go to pytest.
#
#   scripts/test.sh          runs all, and installs TensorFlow, onnx-tf, an old runtime, MediaPipe, LiteRT.js and a software GPU
#   scripts/test.sh --quick  runs a slice that needs none of those, in a minute or two
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ "${1-}" = --quick ]; then
    shift
    set -- -m quick "$@"
    ./venv-setup.sh --with-tests
else
    ./venv-setup.sh --with-tests --with-tensorflow --with-onnx-tf --with-old-runtime --with-mediapipe --with-litert-js
    export LITERT_JS=$PWD/.venv/litert-js
    . scripts/gpu-driver.sh
fi
unset PYTHONDONTWRITEBYTECODE # Many tests start a process.
export PATH=$PWD/.venv/bin:$PATH
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -ra "$@"
