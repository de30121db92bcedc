"""Takes a model through the driver's stages without writing it, and goes on past each refusal that allows it."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple, cast

from encircle.backends.flatbuffer.encode import schema_of, write_module
from encircle.driver import passes
from encircle.driver.boundary import only_refusals
from encircle.driver.entries import Entry, Source, naming_the_signature
from encircle.driver.formats import format_of
from encircle.driver.garbage_collection import collector_paused
from encircle.driver.opening import open_entries, stages_of
from encircle.driver.preparation import suggesting_flags
from encircle.driver.run import DryRun
from encircle.errors import ConversionError, InternalError
from encircle.frontend.onnx.model import Model
from encircle.ir.graph import Findings, Module
from encircle.options import Options
from encircle.targets.spec.target import Target


class Position(NamedTuple):
    """Names the pass at which an attempt is. Stages are counted through all entries, and 0 is the lowering."""

    stage: int = 0
    name: str = ""


class Attempt:
    """Holds one dry conversion, which runs only as far as it is asked to.

    Unless it `quantizes`, it leaves the weights as they are, and ends where calibration would start.
    """

    def __init__(self, source: Source | Model, options: Options, target: Target, *, quantizes: bool = True) -> None:
        self.source, self.options, self.target, self.quantizes = source, options, target, quantizes
        self.run = DryRun(options)
        self.entries: list[Entry] = []
        self.refusals: list[ConversionError] = []
        self.position = Position()
        self.has_ended = self.is_complete = False
        """An attempt that has ended without being complete has met a refusal that hides the rest."""
        self._steps = self._take_steps()

    def go_to_next_refusal(self) -> None:
        count = len(self.refusals)
        while not self.has_ended and len(self.refusals) == count:
            self._step()

    def go_past(self, position: Position) -> bool:
        """Run the pass at `position` and all before it. Return False if the attempt ends in an earlier stage."""
        self._step()
        while not self.has_ended and self.position != position and self.position.stage <= position.stage:
            self._step()
        return self.position.stage >= position.stage

    def finish(self) -> None:
        while not self.has_ended:
            self._step()

    def _step(self) -> None:
        try:
            with collector_paused(), only_refusals():
                self.has_ended = not next(self._steps, False)
        except ConversionError as error:
            self.has_ended = True
            # The passes are not made for a graph that keeps what was refused, so they may well stumble over it.
            if not (self.refusals and isinstance(error, InternalError)):
                self.refusals.append(error)

    def _take_steps(self) -> Iterator[bool]:
        self.entries, target = open_entries(self.run, self.source, self.target, format_of(""))
        yield True
        for entry in self.entries:
            assert entry.graph
            findings = entry.graph.findings = Findings()
            for stage, steps in stages_of(entry, target):
                self.position = Position(self.position.stage + 1)
                if stage == "quantize" and not self.quantizes and self.options.quantize:
                    if self.options.calibrates:
                        return
                    continue
                with naming_the_signature(entry.name), suggesting_flags(entry.model):
                    for step in steps:
                        self.position, count = self.position._replace(name=step.name), len(findings.refusals)
                        try:
                            passes.run_pass(step, entry.graph)
                        finally:
                            self.refusals += [_spelled_out(error, entry) for error in findings.refusals[count:]]
                        yield True
        if not self.refusals:
            _pack_tables(self.entries, target)
        self.is_complete = True


def _spelled_out(error: ConversionError, entry: Entry) -> ConversionError:
    """Give a recorded refusal what a raised one gets on its way out."""
    with suppress(ConversionError), naming_the_signature(entry.name), suggesting_flags(entry.model):
        raise error
    return error


class _TablesArePackedError(Exception):
    """The writer has come to its first byte."""


class _NoFile(io.RawIOBase):
    def write(self, data: object) -> int:
        raise _TablesArePackedError


def _pack_tables(entries: list[Entry], target: Target) -> None:
    """Let the writer refuse what the schema or the size of a file rules out. It makes the weights only after that."""
    module = Module({entry.signature: entry.graph for entry in entries if entry.graph})
    with suppress(_TablesArePackedError):
        write_module(module, cast(BinaryIO, _NoFile()), schema_of(target), large=target.large_files)
