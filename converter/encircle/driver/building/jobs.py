"""Runs conversions side by side. Each has a process, so that one that crashes takes no other with it."""

import logging
import pickle
import queue
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from encircle.driver.building.records import Record
from encircle.driver.building.settings import Settings
from encircle.errors import StageError
from encircle.files import Use
from encircle.report.refusal_facts import of_refusal
from encircle.runtimes.process import Ending, running

logger = logging.getLogger("encircle")
_WORKER = Path(__file__).with_name("worker.py")


class Job(NamedTuple):
    folder: Path
    """The conversion runs here, so its reports and messages have the paths as the settings spell them."""
    settings: Settings
    request: str
    named_outputs: list[Path]
    read_by_others: list[Use]
    written_by_others: list[Use]
    shares_measurements: bool


class Failure(NamedTuple):
    report: dict[str, Any]
    """It is the JSON report, whose entry `error` has the cause."""


def run_jobs(jobs: Mapping[str, Job], at_once: int, on_end: Callable[[str, Record | Failure, float], None]) -> None:
    """Run the jobs, and call `on_end` with the name, the outcome and the seconds of each as it ends."""
    endings: queue.SimpleQueue[tuple[str, Ending]] = queue.SimpleQueue()
    waiting, started = list(jobs), dict[str, float]()

    def announce(name: str, ending: Ending) -> None:
        endings.put((name, ending))

    with tempfile.TemporaryDirectory(prefix="encircle-") as folder, ExitStack() as processes:
        files = {name: Path(folder, f"job-{number}") for number, name in enumerate(jobs)}
        for done in range(len(jobs)):
            while waiting and len(started) < at_once:
                name = waiting.pop(0)
                files[name].write_bytes(pickle.dumps(jobs[name]))
                command = [sys.executable, "-P", str(_WORKER), str(files[name])]
                processes.enter_context(running(command, Path(folder), partial(announce, name)))
                started[name] = time.perf_counter()
            stage = f"{done} of {len(jobs)} done, building {', '.join(started)}"
            logger.info("%s", stage, extra={"stage": stage})
            name, ending = endings.get()
            outcome = _crash(ending, at_once) if ending.code else pickle.loads(files[name].read_bytes())
            on_end(name, outcome, time.perf_counter() - started.pop(name))


def _crash(ending: Ending, at_once: int) -> Failure:
    may_lack_memory = ending.code < 0 and ending.code == -signal.SIGKILL and at_once > 1
    error = StageError(f"the conversion {ending}", hint="--jobs 1 needs less" if may_lack_memory else "")
    return Failure(of_refusal("convert", error))
