"""Measures converted files on their consumers on this machine, beside their source."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from encircle.backends.flatbuffer.describe import describe
from encircle.backends.flatbuffer.encode import schema_of
from encircle.driver.bench_inputs import inputs_of_both, inputs_of_file, last_step_of_file, last_step_of_source
from encircle.driver.bench_operators import timed_operators
from encircle.driver.boundary import public
from encircle.driver.formats import target_for
from encircle.driver.preparation import is_folder, prepared
from encircle.driver.verify import cut_of, flatbuffer_in, verify
from encircle.errors import ConversionError, OptionError, VerificationError
from encircle.files import StrPath, note_read
from encircle.frontend.decoder.merged import branch_of
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import read
from encircle.frontend.onnx.saving import as_file
from encircle.ir import Array
from encircle.options import Options
from encircle.report.bench_page import write_reports
from encircle.report.bench_report import Benchmark, this_machine
from encircle.report.facts import Facts
from encircle.report.publishing import ReportPaths, check_reports
from encircle.report.report import MismatchError
from encircle.runtimes.browser import Browser
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_profiler import Profiles
from encircle.runtimes.onnx_runtime import OnnxRuntime
from encircle.runtimes.runner import LoadError, RunError
from encircle.runtimes.samples import Data, repeatable
from encircle.runtimes.selection import runner_for
from encircle.runtimes.timing import FEWEST_ROUNDS, Job, Latencies, PeakMemory
from encircle.verification.converted_file import DECODE, Converted
from encircle.verification.source_model import Source

_METHOD = "LiteRT's profiler, with XNNPACK's kernels matched to the operators by their order and kind"
_MOST_SHARE = 1.15


@dataclass
class _Row:
    """One signature of a file, or the source. `facts` is its entry in the report."""

    facts: Facts
    job: Job
    profiled: Job | None = None


@dataclass
class _Bench:
    """What the files of one call share. `stack` keeps the copies that the runtimes read."""

    source: StrPath | onnx.ModelProto | None
    model: Model | None
    data: Data | None
    options: Options
    signature: str | None
    threads: int
    stack: ExitStack
    source_rows: dict[object, _Row] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@public
def bench(
    files: StrPath | Sequence[StrPath],
    *,
    source: StrPath | onnx.ModelProto | None = None,
    target: StrPath | Sequence[StrPath] | None = None,
    signature: str | None = None,
    data: Data | None = None,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    threads: int = 1,
    seconds: float = 2,
    report: ReportPaths = None,
) -> Benchmark:
    """Measure the latency, peak memory, size and time by operator of converted files, on this machine.

    The keywords are the flags of `encircle bench`.
    """
    paths = [Path(each) for each in _listed(files)]
    targets: list[StrPath | None] = [*_listed(target)] or [None]
    if not paths or len(targets) not in (1, len(paths)):
        raise OptionError("give at least one file, and --target once for all files or once for each")
    if threads < 1 or threads != int(threads) or not 0 <= seconds < float("inf"):
        raise OptionError(f"--threads must be at least 1 and --seconds at least 0, not {threads} and {seconds}")
    note_read(*paths)
    check_reports(report)
    model = None if source is None or is_folder(source) else read(source)
    with ExitStack() as stack:
        samples = None if data is None else repeatable(data)
        shared = _Bench(source, model, samples, Options(input_shapes=input_shapes), signature, int(threads), stack)
        rows = []
        for path, name in zip(paths, targets * len(paths), strict=False):
            with _about(path):
                rows += _rows_of(shared, path, name)
        rows += _source_that_runs(shared)
        _add_latencies(shared, rows, seconds)
        _add_operators(shared, [row for row in rows if row.profiled], seconds / 2)
    content = {"machine": this_machine(), "threads": shared.threads, "notes": list(dict.fromkeys(shared.notes))}
    result = Benchmark({**content, "rows": [row.facts for row in rows]})
    write_reports(result.to_dict(), report)
    return result


def _listed(given: StrPath | Sequence[StrPath] | None) -> list[StrPath]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


@contextmanager
def _about(path: Path) -> Iterator[None]:
    """Name the file in an error that does not name it yet."""
    try:
        yield
    except ConversionError as error:
        if str(path) not in error.reason:
            error.nodes.insert(0, path)
        raise


def _rows_of(shared: _Bench, path: Path, target: StrPath | None) -> list[_Row]:
    """Return a row for each signature of a file, with all but the times."""
    consumer = None if target is None else target_for(path.suffix, target)
    schema = schema_of(consumer) if consumer else None
    flatbuffer = shared.stack.enter_context(flatbuffer_in(path))
    whole = Converted(flatbuffer, schema, runner_for(consumer) if consumer else None)
    is_litert = isinstance(whole.runner, LiteRT)
    on_litert = whole if is_litert else Converted(flatbuffer, schema, LiteRT(xnnpack=True))
    is_decoder = whole.decode_step() is not None
    names: list[str | None] = [shared.signature] if shared.signature else [None]
    if whole.other_signatures and not shared.signature:
        names = [each["name"] for each in describe(flatbuffer, schema)["signatures"]]
    rows = []
    for name in names:
        file = whole.at(name) if name else whole
        is_compared = shared.source is not None and name == (DECODE if is_decoder and DECODE in names else names[0])
        inputs = _inputs(shared, file, is_decoder=is_decoder, is_compared=is_compared)
        job = shared.stack.enter_context(file.job(inputs))
        profiled = (
            job if is_litert else shared.stack.enter_context((on_litert.at(name) if name else on_litert).job(inputs))
        )
        facts = _facts(str(path), name, file.runtime_title, path.stat().st_size, job, [x.name for x in file.inputs])
        if is_compared:
            facts["outputs"] = _outputs_kept(shared, path, target, name)
        rows.append(_Row(facts, job, profiled))
    if not isinstance(whole.runner, Browser):
        try:
            [peak] = PeakMemory([row.job for row in rows], shared.threads).results()
        except RunError as error:
            if shared.data is None and not isinstance(error, LoadError):
                error.hints.append("the inputs were seeded, and --data gives real ones")
            raise
        for row in rows:
            row.facts["peak_bytes"] = peak
    return rows


def _facts(path: str, signature: str | None, runtime: str, size: int, job: Job, names: Sequence[str]) -> Facts:
    shapes = {name: list(array.shape) for name, array in zip(names, job.inputs, strict=True)}
    known = {"path": path, "signature": signature, "runtime": runtime, "file_bytes": size, "input_shapes": shapes}
    return (
        known
        | dict.fromkeys(("peak_bytes", "latency", "outputs", "operators", "method"))
        | dict.fromkeys(("is_source", "profiled_elsewhere"), False)
    )


def _inputs(shared: _Bench, file: Converted, *, is_decoder: bool, is_compared: bool) -> list[Array]:
    """Return the inputs of a signature. If it is compared, the source gets a row with the same sample."""
    if is_decoder:
        inputs = last_step_of_file(file)
        if is_compared and shared.model:
            source = Source(branch_of(shared.model, with_past=True))
            _add_source(shared, source, last_step_of_source(file, source))
        elif is_compared:
            shared.notes.append("the source is not timed, as an encoder-decoder is several models")
        return inputs
    if not (is_compared and shared.model):
        return inputs_of_file(file, shared.data, shared.options.input_shapes or {})
    starts, ends = cut_of(shared.model, file) if file.is_ours else (None, None)
    source = Source(prepared(shared.model, replace(shared.options, inputs=starts, outputs=ends)))
    inputs, own = inputs_of_both(file, source, shared.data)
    _add_source(shared, source, own)
    return inputs


def _add_source(shared: _Bench, source: Source, inputs: Sequence[Array]) -> None:
    """Give the source one row for all files that have the same sizes and the same outputs."""
    assert shared.model
    key = (*(array.shape for array in inputs), *source.outputs)
    if key not in shared.source_rows:
        path = shared.stack.enter_context(as_file(source.model)).absolute()
        runner = OnnxRuntime(optimizes=True, threads=shared.threads)
        job = Job(runner, str(path), inputs, len(source.model.proto.graph.output))
        name = os.fspath(shared.source) if isinstance(shared.source, str | os.PathLike) else "the source"
        size = sum(each.stat().st_size for each in shared.model.files) or path.stat().st_size
        facts = _facts(name, None, runner.title, size, job, [value.name for value in source.inputs])
        shared.source_rows[key] = _Row(facts | {"is_source": True}, job)


def _source_that_runs(shared: _Bench) -> Iterator[_Row]:
    for row in shared.source_rows.values():
        try:
            [row.facts["peak_bytes"]] = PeakMemory([row.job], shared.threads).results()
            yield row
        except RunError as error:
            shared.notes.append(f"the source is not timed: {error}")


def _outputs_kept(shared: _Bench, path: Path, target: StrPath | None, signature: str | None) -> Facts | None:
    """Return the verification of the outputs. A file that fails it still gets its figures."""
    assert shared.source is not None
    shapes = shared.options.input_shapes
    try:
        report = verify(
            shared.source,
            path,
            data=shared.data,
            target=target,
            signature=signature,
            input_shapes=shapes,
            outputs_only=True,
        )
    except MismatchError as error:
        report = error.report
        shared.notes.append(f"{path} fails verification: {error}")
    except VerificationError as error:
        shared.notes.append(f"{path} is not compared with the source: {error}")
        return None
    verification = report.to_dict()["verification"]
    if verification["quantized"] and shared.data is None and verification["input_shapes"]:
        shared.notes.append("seeded inputs say little about a quantized model's accuracy: give real ones with --data")
    return {key: verification[key] for key in ("passed", "inconclusive", "quantized", "inputs", "samples", "outputs")}


def _add_latencies(shared: _Bench, rows: Sequence[_Row], seconds: float) -> None:
    """Time all rows in one process. A browser is a process of its own, so it comes after them."""
    together = [row for row in rows if not isinstance(row.job.runner, Browser)]
    times = iter(Latencies([row.job for row in together], shared.threads, seconds).results() if together else ())
    for row in rows:
        if isinstance(browser := row.job.runner, Browser):
            list(browser.execute(Path(row.job.path), [row.job.inputs] * (FEWEST_ROUNDS + 1)))
            shared.notes.append("a browser is timed by itself, and its memory is not measured")
        own = browser.seconds[-FEWEST_ROUNDS:] if isinstance(browser, Browser) else next(times)
        row.facts["latency"] = {"best": min(own), "median": statistics.median(own), "runs": len(own)}


def _add_operators(shared: _Bench, rows: Sequence[_Row], seconds: float) -> None:
    """Profile all rows in one process, or else each by itself, so that one failure costs the others nothing."""
    jobs = [row.profiled for row in rows if row.profiled]
    try:
        profiles = Profiles(jobs, shared.threads, seconds).results()
    except RunError as error:
        if len(rows) == 1:
            shared.notes.append(f"{rows[0].facts['path']} has no times by operator: under the profiler, {error}")
        else:
            for row in rows:
                _add_operators(shared, [row], seconds / len(rows))
        return
    nodes = shared.model.proto.graph.node if shared.model else []
    for row, job, events in zip(rows, jobs, profiles, strict=True):
        row.facts["operators"] = timed_operators(job, events, nodes)
        has_kernels = any(event.operator is None for event in events)
        method = _METHOD if has_kernels else "LiteRT's profiler"
        if job is row.job and sum(event.seconds for event in events) > _MOST_SHARE * row.facts["latency"]["best"]:
            shared.notes.append("the operators take longer than the whole, since the profiler also counts other load")
        row.facts |= {"method": method, "profiled_elsewhere": job is not row.job}
