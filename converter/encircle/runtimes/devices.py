"""Runs a file on tflite-micro and on onert, and compiles one with Arm's Vela."""

import contextlib
import csv
import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from encircle.runtimes.runner import Array, Runner, Runs

_ARENA_BYTES = 2**30  # No microcontroller has this much, but only values are checked and untouched pages are free.


class Micro(Runner):
    """The interpreter of LiteRT for Microcontrollers, built for the host."""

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
            interpreter.reset()  # A fused LSTM keeps its state.
            for position, array in enumerate(inputs):
                interpreter.set_input(array, position)
            interpreter.invoke()
            yield from map(interpreter.get_output, range(output_count))


class Onert(Runner):
    """The runtime of Samsung's ONE."""

    title = "onert"
    package = "--pre onert"
    cause_lines = 2
    reads_circle = True
    reuses_outputs = True

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        import onert

        session = onert.infer.session(model)
        for inputs in runs:
            yield from session.infer(inputs)


class Vela(Runner):
    """Arm's compiler for Ethos-U. It runs nothing, but says what it leaves to the CPU and how much memory it plans."""

    title = "Vela"
    package = "ethos-u-vela"
    cause_lines = 2

    def __init__(self, accelerator: str) -> None:
        self.accelerator = accelerator

    def run(self, model: str, runs: Runs) -> Iterator[dict[str, Any]]:
        """Yield the report's entry `vela`."""
        from ethosu.vela import vela

        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                status = vela.main([model, "--accelerator-config", self.accelerator, "--output-dir", folder])
            print(printed.getvalue())
            counts = dict(re.findall(r"^(CPU|NPU) operators = (\d+)", printed.getvalue(), re.MULTILINE))
            if status or not counts:
                raise RuntimeError("".join(printed.getvalue().strip().splitlines()[-1:]))
            [summary] = csv.DictReader(next(Path(folder).glob("*_summary_*.csv")).read_text().splitlines())
        kibibytes = {key.removesuffix("_memory_used"): value for key, value in summary.items() if "_memory_used" in key}
        yield {
            "accelerator": self.accelerator,
            "cpu_operators": int(counts["CPU"]),
            "npu_operators": int(counts["NPU"]),
            "memory_bytes": {area: round(float(size) * 1024) for area, size in kibibytes.items() if float(size)},
        }
