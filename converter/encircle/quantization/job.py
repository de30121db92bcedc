"""What the pipeline and the quantizer's process tell each other, through a folder."""

import pickle
from dataclasses import dataclass
from pathlib import Path

ACTIVATION_BITS = {"int8": 8, "int16x8": 16}
"""The modes that quantize activations, and so need calibration."""
SAMPLE_DONE = "calibrated a sample"
"""The line that the process prints after each one."""


@dataclass(frozen=True)
class Job:
    """`kept` are subgraph and index of the results that stay float. A sample is an .npz of the inputs in order."""

    source: Path
    folder: Path
    mode: str
    integer_io: bool
    kept: set[tuple[int, int]]
    samples: list[Path]
    xnnpack: bool

    @property
    def result(self) -> Path:
        return self.folder / "quantized.tflite"

    @property
    def ranges(self) -> Path:
        """JSON: the least and the greatest value that calibration saw, by tensor name."""
        return self.folder / "ranges.json"

    def save(self) -> Path:
        path = self.folder / "job.pickle"
        path.write_bytes(pickle.dumps(self))
        return path
