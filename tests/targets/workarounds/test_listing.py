"""A workaround runs only for a target that lists it, and in the order of the schedule."""

from dataclasses import replace

import numpy as np
import pytest

import encircle
from encircle.backends.flatbuffer.describe import describe
from encircle.driver.passes import Context, stages_for
from encircle.ir import Graph
from encircle.options import Options
from encircle.targets.loading import load_target
from encircle.targets.workarounds import schedule
from helpers.checks import parse

TIMES_ZERO = parse(
    "(float[4,8] x, float[1,8] row) => (y) { known = Mul(x, zero) y = Max(known, row) }", zero=np.float32(0)
)


def target_file(folder, text):
    (folder / "mine.toml").write_text(text)
    return folder / "mine.toml"


def test_the_passes_take_the_workarounds_in_the_order_of_the_schedule():
    target = replace(load_target("litert"), workarounds=tuple(schedule.ALL), delegate=None)
    names = [each.name for _, passes in stages_for(Graph(), Context(Options(), target)) for each in passes]
    assert [name for name in names if name in schedule.ALL] == list(schedule.ALL)


def test_a_workaround_cannot_come_before_one_that_it_follows():
    def early(graph, target): ...
    def late(graph, target): ...

    with pytest.raises(AssertionError, match="late must follow early"):
        schedule.Slot(schedule.Workaround(late, after=[early]), schedule.Workaround(early))


@pytest.mark.parametrize(("target", "suffix"), [("micro", ".tflite"), ("circle", ".circle"), ("onert", ".circle")])
def test_no_operator_for_xnnpack_where_it_never_runs(target, suffix, tmp_path):
    report = encircle.convert(TIMES_ZERO, tmp_path / f"model{suffix}", target=target, verify=True)
    assert set(describe(report.output)["operators"]) == {"MUL", "MAXIMUM"}


def test_file_with_the_table_gets_what_it_lists(tmp_path):
    path = target_file(tmp_path, "extends = 'micro'\n[workarounds]\nshared_memory = false\nempty_outputs = true")
    own, inherited = (set(load_target(name).workarounds) for name in (path, "micro"))
    assert own == inherited - {"shared_memory"} | {"empty_outputs"}
