"""Runs a job on a chat template in a child process, under limits of time and memory that Jinja2's sandbox lacks."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from encircle.errors import StageError
from encircle.runtimes.process import Ending
from encircle.runtimes.runner import RunError, Runner, Runs

MOST_SECONDS = 10.0
"""This is processor time, so a busy machine does not reach it sooner."""
MOST_BYTES = 512 << 20
Result = TypeVar("Result")


class TemplateSandbox(Runner, Generic[Result]):
    title = "Jinja2"
    package = "'path/to/encircle[language]'"

    def __init__(self, job: Callable[[], Result]) -> None:
        self.job, self.seconds = job, MOST_SECONDS

    def result(self) -> Result:
        results: list[Result] = list(self.execute(Path(os.devnull), ()))
        return results[0]

    def run(self, model: str, runs: Runs) -> Iterator[Result]:
        signal.setitimer(signal.ITIMER_PROF, self.seconds)  # The signal ends the process, even inside one operator.
        if sys.platform == "linux":  # macOS does not enforce the limit.
            import resource

            in_use = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
            given = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
            limit = min([in_use + MOST_BYTES, *given])
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            yield self.job()
        except MemoryError:
            raise MemoryError(f"it passes the limit of {MOST_BYTES >> 20} MiB of memory") from None

    def failure(self, ending: Ending) -> RunError | StageError:
        if ending.code == -signal.SIGPROF:
            return RunError(f"it passes the limit of {self.seconds:g} seconds")
        return RunError(ending.last_words()) if ending.code > 0 else super().failure(ending)
