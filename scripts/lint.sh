#!/usr/bin/env bash
# Checks style, types and the direction of imports. mypy reads the types of the packages that the tests install.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

./venv-setup.sh --with-lint --with-tests
PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check .
mypy --strict
lint-imports
