"""Says what a file needs on a small device: the arena on tflite-micro, and Vela's plan for an Ethos-U."""

from importlib.util import find_spec
from pathlib import Path

from encircle.backends.flatbuffer.arena import read_allocation
from encircle.backends.flatbuffer.encode import schema_of
from encircle.driver.run import Run
from encircle.errors import Caution, UnsupportedError, VerificationError
from encircle.report.facts import Facts
from encircle.runtimes.devices import Vela
from encircle.runtimes.runner import RunError
from encircle.targets.spec.target import Target


def device_facts(run: Run, written: Path, target: Target) -> Facts:
    """Return more keys for the report's `result`."""
    if target.runtime == "micro":
        with run.stage("arena"):
            arena, limit = arena_bytes(run, written, target), run.options.arena_limit
        if arena and limit and arena > limit:
            raise UnsupportedError(f"the model does not fit --max-arena {limit:,}: it takes {arena:,} bytes")
        return {"arena_bytes": arena}
    if target.vela and run.options.verify:
        with run.stage("vela"):
            return {"vela": _compiled(run, written, Vela(target.vela))}
    return {}


def arena_bytes(run: Run, written: Path, target: Target) -> int | None:
    try:
        return read_allocation(written, schema_of(target)).size()
    except UnsupportedError as error:  # The target file may describe a build with other kernels.
        run.note(Caution(f"the arena's size is not stated: {error}"))
        return None


def _compiled(run: Run, written: Path, vela: Vela) -> Facts | None:
    if not find_spec("ethosu"):
        run.note(Caution(f"the file was not compiled for the NPU: pip install {vela.package}"))
        return None
    try:
        [facts] = vela.execute(written, [])
    except RunError as error:
        raise VerificationError(f"the file does not compile for {vela.accelerator}: {error}") from error
    return dict(facts)
