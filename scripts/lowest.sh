#!/usr/bin/env bash
# Runs the demo and a quick slice of the tests on the lowest versions that pyproject.toml allows.
# The argument is the folder for that environment (default: .venv/lowest). PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=${1:-$PWD/.venv/lowest}
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"

# Each dependency is pinned to the version behind its ">=".
"$venv/bin/python" - >"$venv/pins.txt" <<'END'
import re, tomllib

with open("pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        name, floor = re.match(r"([\w.-]+)>=([\w.]+)", requirement).groups()
        print(f"{name}=={floor}")
END

# The install is not editable, so it also shows whether the wheel holds all that a conversion needs.
"$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile --requirement "$venv/pins.txt" . pytest
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

scripts/demo.sh "$venv"
# That environment has no optional consumer.
"$venv/bin/python" -m pytest -q -k "not onert" tests/frontend/onnx/test_{inspect,legalize,prepare,read,strip}.py \
    tests/driver/test_convert.py tests/frontend/lowering/test_control.py
