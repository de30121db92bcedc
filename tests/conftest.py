"""Hooks that hold for all tests."""

import os

import pytest

from encircle.driver import graphs
from encircle.ir.checker import Checker


@pytest.fixture(autouse=True, scope="session")
def check_the_graph_after_every_pass():
    run_pass, last = graphs.run_pass, {}

    def checked(each, graph):
        if graph not in last:
            last.clear()
            last[graph] = Checker(graph)
            last[graph].check(graph, "lowering")
        run_pass(each, graph)
        last[graph].check(graph, each.name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "run_pass", checked)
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
