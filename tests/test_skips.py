"""A missing consumer skips its tests on a developer's machine, and fails them in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

IN_A_MODULE = "import pytest\npytest.importorskip('absent_consumer')\n"
IN_TESTS = """
import pytest
def test_import(): pytest.importorskip("absent_consumer")
@pytest.mark.skipif(True, reason="no absent_tool")
def test_mark(): ...
@pytest.mark.xfail
def test_known_fault(): assert False
"""


@pytest.mark.parametrize(("ci", "outcome"), [("", "3 skipped, 1 xfailed"), ("true", "1 failed, 1 xfailed, 2 errors")])
def test_skips(tmp_path, ci, outcome):
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("conftest.py").read_text())
    (tmp_path / "test_module.py").write_text(IN_A_MODULE)
    (tmp_path / "test_tests.py").write_text(IN_TESTS)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-o",
        f"pythonpath={Path(__file__).parent}",
        "--continue-on-collection-errors",
    ]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    assert outcome in run.stdout
