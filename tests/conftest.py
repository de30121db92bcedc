"""Hooks that hold for all tests."""

import os

import pytest

from encircle.driver import passes
from encircle.ir import Graph
from helpers.ir_checker import Checker

QUICK = (
    "analysis/",
    "ir/",
    "passes/",
    "report/",
    "frontend/lowering/test_",
    "frontend/onnx/",
    "driver/test_convert.py",
)
"""The tests whose paths start so make up `scripts/test.sh --quick`."""


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(QUICK):
        item.add_marker("quick")


@pytest.fixture(autouse=True, scope="session")
def check_the_graph_after_every_pass():
    run_pass, checkers, running = passes.run_pass, {}, []

    def checked(each, graph):
        if running and running[0].setdefault("copy", graph) is not graph:
            return run_pass(each, graph)  # A pass of calibration may finish many copies, and the first stands for all.
        if running:  # The names in a copy no longer stand on the source's tensors.
            checker = Checker(Graph())
        elif (checker := checkers.get(graph)) is None:
            checkers.clear()
            checker = checkers[graph] = Checker(graph)
            checker.check(graph, "lowering")
        running.append({})
        try:
            run_pass(each, graph)
        finally:
            running.pop()
        return checker.check(graph, each.name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "run_pass", checked)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


def _fail_a_skip_in_ci(report):
    """Tests skip only for a missing consumer or tool. CI installs them all, so there a skip is a fault."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"{report.longrepr[-1]}\nWith CI=true, no test may be skipped."
    return report
