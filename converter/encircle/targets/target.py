"""A target: the flatbuffer schema that is written, and what its consumer takes."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from encircle.errors import OptionError
from encircle.files import StrPath

BUILT_IN = Path(__file__).parent.parent / "schemas"


@dataclass(frozen=True)
class Target:
    name: str
    bindings: str
    identifier: str
    version: int
    large_files: bool


def load_target(name: StrPath | None, suffix: str, circle_schema: str | None = None) -> Target:
    """The target of that name or file; by default the one for outputs that end in `suffix`."""
    name = name or {".tflite": "litert", ".savedmodel": "litert", ".circle": "circle"}.get(suffix)
    if name is None:
        raise OptionError("the output must end in .circle, .tflite or .savedmodel")
    return Target(str(name), **tomllib.loads((BUILT_IN / f"{name}.toml").read_text(encoding="utf-8"))["format"])
