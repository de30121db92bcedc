"""A slice of scripts/mutate.py, in a process of its own: its children fork under a cap on memory."""

import subprocess
import sys

import mutate


def test_damaged_files_are_converted_or_refused():
    run = subprocess.run([sys.executable, mutate.__file__, "200"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "converted" in run.stdout
    assert "refused" in run.stdout
