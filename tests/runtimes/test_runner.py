"""Runners work in a child process, get their inputs one run at a time, and fail in one line."""

import importlib
import os

import numpy as np
import pytest

from encircle.errors import StageError
from encircle.runtimes.runner import LoadError, RunError
from encircle.runtimes.selection import litert_for
from encircle.targets.loading import load_target

SUMMING = """
import os
from encircle.runtimes.runner import Runner

class Summing(Runner):
    title, package = "the adder", "adder"

    def __init__(self, before="", during=""):
        self.before, self.during = before, during

    def run(self, model, runs):
        exec(self.before)
        total = 0
        for [array] in runs:
            exec(self.during)
            total += array.sum()
        yield total, os.getpid()
"""
RUNS = [[np.ones(2**18)]] * 3  # each is larger than a pipe


@pytest.fixture
def summing(tmp_path, monkeypatch):
    (tmp_path / "summing.py").write_text(SUMMING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    runner = importlib.import_module("summing").Summing
    return lambda runs=RUNS, **code: list(runner(**code).execute(tmp_path, runs))


def test_a_runner_may_print_much_and_reduce_all_runs_to_one_result(summing, capfd):
    [(total, process)] = summing(during="print('x' * 2**18, end='')")
    assert total == 3 * 2**18
    assert process != os.getpid()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ({"before": "import absent_consumer"}, StageError, "needs the adder: pip install adder"),
        ({"before": "raise ValueError('bad\\nfile')"}, LoadError, "the adder cannot load it: bad file"),
        ({"during": "raise ValueError('bad size')"}, RunError, "the adder cannot run it: bad size"),
        ({"during": "os.abort()"}, RunError, "the adder crashed with signal 6"),
        ({"before": "os.close(0)"}, RunError, "the adder cannot run it"),
    ],
)
def test_failures(summing, code, kind, message):
    with pytest.raises(kind, match=message) as caught:
        summing(**code)
    assert type(caught.value) is kind


def test_inputs_are_made_only_when_the_child_asks(summing):
    runs = iter(RUNS)
    with pytest.raises(RunError):
        summing(runs, during="os.abort()")
    assert len(list(runs)) == 2


@pytest.mark.parametrize(
    ("target", "xnnpack"), [("litert", True), ("gpu", True), ("micro", False), ("circle", False), ("onert", False)]
)
def test_only_a_file_that_was_made_for_xnnpack_runs_with_it(target, xnnpack):
    assert litert_for(load_target(target)).xnnpack is xnnpack
