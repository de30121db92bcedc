"""The interpreter of LiteRT for Microcontrollers, built for the host."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs

_ARENA_BYTES = 2**30  # far more than a microcontroller has, but only values are checked and untouched pages are free


class Micro(Runner):
    title = "LiteRT for Microcontrollers"
    package = "--pre tflite-micro"
    cause_lines = 2

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        from ai_edge_litert.schema_py_generated import Model
        from tflite_micro.python.tflite_micro import runtime

        content = Path(model).read_bytes()
        interpreter = runtime.Interpreter.from_bytes(content, arena_size=_ARENA_BYTES)
        output_count = Model.GetRootAs(content).Subgraphs(0).OutputsLength()
        for inputs in runs:
            interpreter.reset()  # a fused LSTM keeps its state
            for place, array in enumerate(inputs):
                interpreter.set_input(array, place)
            interpreter.invoke()
            yield from map(interpreter.get_output, range(output_count))


class MicroArena(Micro):
    def run(self, model: str, runs: Runs) -> Iterator[Any]:
        """Yields the bytes of the arena that the model uses. The interpreter only prints them."""
        from tflite_micro.python.tflite_micro import runtime

        interpreter = runtime.Interpreter.from_file(model, arena_size=_ARENA_BYTES)
        with tempfile.TemporaryFile() as printed:
            os.dup2(printed.fileno(), 2)
            interpreter.print_allocations()
            printed.seek(0)
            [total] = re.findall(rb"Arena allocation total (\d+)", printed.read())
        yield int(total)
