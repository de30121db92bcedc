#!/usr/bin/env bash
# Sets up .venv, builds a small model, converts it to both formats and checks each against the source.
# The argument, if any, is the absolute path of another environment that has encircle.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

[ $# -gt 0 ] || ./venv-setup.sh
PATH=${1:-$PWD/.venv}/bin:$PATH
mkdir -p build/demo
python scripts/example_model.py build/demo/model.onnx

cd build/demo
for output in model.circle model.tflite; do
    printf '\n$ encircle convert model.onnx -o %s --verify\n' "$output"
    encircle convert model.onnx -o "$output" --verify
done
printf '\nThe files are in build/demo. Run `source .venv/bin/activate` to use the command yourself.\n'
