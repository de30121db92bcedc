"""Arm's compiler for Ethos-U. It runs nothing, but says what it leaves to the CPU and how much memory it plans."""

import contextlib
import csv
import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from encircle.runtimes.runner import Runner, Runs


class Vela(Runner):
    title = "Vela"
    package = "ethos-u-vela"
    cause_lines = 2

    def __init__(self, accelerator: str) -> None:
        self.accelerator = accelerator

    def run(self, model: str, runs: Runs) -> Iterator[dict[str, Any]]:
        """Yields one dict, as the report has it."""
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
