"""Measures the latency and the peak memory of models on their runtimes, in a child process."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from encircle.errors import StageError
from encircle.runtimes.devices import Micro, Onert
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_gpu import Accelerator
from encircle.runtimes.process import Ending
from encircle.runtimes.runner import Array, RunError, Runner, Runs, Signature

Result = TypeVar("Result")
FEWEST_ROUNDS = 5


class Job(NamedTuple):
    """One call of a model, as an app repeats it."""

    runner: Runner
    path: str
    inputs: Sequence[Array]
    output_count: int
    signature: Signature | None = None
    subgraph: int = 0

    @property
    def file(self) -> Hashable:
        """The signatures of one file on one runtime share this, and so their weights."""
        return os.path.realpath(self.path), self.runner.title, self.runner.remark


def interleaved(calls: Sequence[Callable[[], Result]], seconds: float, most: int = 10_000) -> list[list[Result]]:
    """Make the calls in turn for so long, and return the results of each. Other load then slows all of them alike."""
    rounds: list[list[Result]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or (time.perf_counter() < deadline and len(rounds) < most):
        rounds.append([call() for call in calls])
    return [list(results) for results in zip(*rounds, strict=True)]


class Measurement(Runner):
    """A runner that brings its own models and inputs."""

    def __init__(self, jobs: Sequence[Job], threads: int) -> None:
        self.jobs, self.threads = jobs, threads
        self.title = " or ".join(dict.fromkeys(job.runner.title for job in jobs))

    def results(self) -> list[Any]:
        return list(self.execute(Path(self.jobs[0].path), ()))

    def failure(self, ending: Ending) -> RunError | StageError:
        runner = self.jobs[0].runner
        return runner.failure(ending) if runner.title == self.title else super().failure(ending)


class Latencies(Measurement):
    """It yields the seconds of each run of each job."""

    def __init__(self, jobs: Sequence[Job], threads: int, seconds: float) -> None:
        super().__init__(jobs, threads)
        self.seconds = seconds

    def run(self, model: str, runs: Runs) -> Iterator[list[float]]:
        pairs = zip(_loaded(self.jobs, self.threads, runs), self.jobs, strict=True)
        timers = [partial(_seconds_of, call, _is_on_one_core(job.runner, self.threads)) for call, job in pairs]
        yield from interleaved(timers, self.seconds)


class PeakMemory(Measurement):
    """It yields the bytes by which its process grows at most, as it loads one file and runs the jobs of that file."""

    def run(self, model: str, runs: Runs) -> Iterator[int]:
        _import_runtime(self.jobs[0].runner)
        before = _peak_bytes()
        for call in _loaded(self.jobs, self.threads, runs):
            call()
        yield _peak_bytes() - before


def _is_on_one_core(runner: Runner, threads: int) -> bool:
    return threads == 1 and not isinstance(runner, Accelerator)


def _seconds_of(call: Callable[[], object], on_one_core: bool) -> float:
    """Time one call. On one core, the time in which other programs had that core can be left out."""
    cpu_start, start = time.process_time(), time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return min(seconds, time.process_time() - cpu_start) if on_one_core else seconds


def _loaded(jobs: Sequence[Job], threads: int, runs: Runs) -> list[Callable[[], object]]:
    """Return a function for each job that runs it again. Each has run once, since a first run also sets things up."""
    os.environ["NUM_THREADS"] = str(threads)  # onert reads this.
    interpreters: dict[Hashable, Any] = {}
    calls: list[Callable[[], object]] = []
    for job in jobs:
        if isinstance(job.runner, LiteRT):
            job.runner.threads = threads
            if job.file not in interpreters:
                interpreters[job.file] = job.runner.load(job.path)
            list(runs)  # The child process then knows that a failure is not one to load the model.
            first_run(interpreters[job.file], job)
            calls.append(partial(_invoke, interpreters[job.file], job.subgraph))
        else:
            results = job.runner.run(job.path, itertools.chain(runs, itertools.repeat(job.inputs)))
            calls.append(partial(_take, results, job.output_count))
            calls[-1]()
    return calls


def first_run(interpreter: Any, job: Job) -> list[dict[str, Any]]:
    """Give a job's inputs to LiteRT's interpreter, run it, and return the descriptions of its outputs."""
    if job.signature is None:
        LiteRT.invoke(interpreter, job.inputs)
        return list(interpreter.get_output_details())
    call = interpreter.get_signature_runner(job.signature.name)
    call(**dict(zip(job.signature.inputs, job.inputs, strict=True)))
    details = call.get_output_details()
    return [details[key] for key in job.signature.outputs]


def _invoke(interpreter: Any, subgraph: int) -> None:
    """Run on the inputs that are in place. The public call of a signature would copy all inputs and outputs."""
    interpreter._interpreter.Invoke(subgraph)


def _take(results: Iterator[object], count: int) -> None:
    for _ in range(count):
        next(results)


def _import_runtime(runner: Runner) -> None:
    """Import the runtime's package, so that its memory does not count as the model's."""
    if isinstance(runner, Micro):
        import tflite_micro.python.tflite_micro.runtime  # noqa: F401
    elif isinstance(runner, Onert):
        import onert  # noqa: F401
    elif runner.package == LiteRT.package:
        import ai_edge_litert.interpreter  # noqa: F401
    else:
        import onnxruntime  # noqa: F401


def _peak_bytes() -> int:
    """Return the largest resident size of this process so far. On Linux, `getrusage` would start at the parent's."""
    if sys.platform == "linux":
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text(errors="replace").splitlines())
        return int(fields["VmHWM"].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
