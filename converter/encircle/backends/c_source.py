"""Writes a TFLite file as C++ for LiteRT for Microcontrollers: an array, and a header that registers its operators."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from encircle.backends.flatbuffer.container import ALIGNMENT
from encircle.backends.flatbuffer.describe import describe
from encircle.version import __version__

ETHOS_U = "CUSTOM ethos-u"
"""Vela replaces the operators that the NPU runs by this one."""
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    ETHOS_U: "EthosU",
}
_BYTES_PER_LINE = 16
HEADER_START = rb"// Written by encircle \S+\.\r?\n"
"""This matches the start of a header from any release."""

_SOURCE_START = """\
// Written by encircle {version}.
#include "{header}"

alignas({alignment}) const unsigned char {prefix}_data[] = {{
"""
_HEADER = """\
// Written by encircle {version}.
{interface}
#ifndef ENCIRCLE_{prefix}_H_
#define ENCIRCLE_{prefix}_H_

// For tflite::GetModel.
alignas({alignment}) extern const unsigned char {prefix}_data[];
constexpr unsigned long {prefix}_size = {size};
{arena}
// Takes a tflite::MicroMutableOpResolver<{prefix}_operator_count>, and is true if each step gave kTfLiteOk.{custom}
constexpr unsigned int {prefix}_operator_count = {count};
template <typename Resolver>
bool {prefix}_register_operators(Resolver& resolver) {{
{registrations}
  return true;
}}

#endif
"""
_ARENA = """
// Enough for the reference kernels and for CMSIS-NN, scratch buffers included. Align the arena to {alignment} bytes.
constexpr unsigned long {prefix}_arena_size = {size};
"""


def write_array(model: Path, file: TextIO, header: Path) -> None:
    names = {"version": __version__, "header": included_name(header), "alignment": ALIGNMENT, "prefix": _prefix(header)}
    file.write(_SOURCE_START.format(**names))
    with model.open("rb") as content:
        while line := content.read(_BYTES_PER_LINE):
            file.write(f"  0x{line.hex(',').replace(',', ', 0x')},\n")
    file.write("};\n")


def included_name(header: Path) -> str:
    """Return the header's name as text that gives its bytes on disk when encoded with `surrogateescape`."""
    return os.fsencode(header.name).decode(errors="surrogateescape")


def header_text(model: Path, header: Path, arena_bytes: int | None) -> str:
    """Return the header. Its function is a template, so that both files compile without the runtime's headers."""
    described, prefix = describe(model), _prefix(header)
    kinds = sorted(described["operators"])
    custom = [kind for kind in kinds if kind.startswith("CUSTOM") and kind != ETHOS_U]
    registrations = [f"  if (resolver.Add{_method(kind)}() != 0) return false;" for kind in kinds if kind not in custom]
    return _HEADER.format(
        version=__version__,
        interface="\n".join(_interface(described)),
        prefix=prefix,
        alignment=ALIGNMENT,
        size=described["file_bytes"],
        arena=_ARENA.format(alignment=ALIGNMENT, prefix=prefix, size=arena_bytes) if arena_bytes else "",
        custom="".join(f"\n// It leaves {_quoted(kind)} to your own call of AddCustom." for kind in custom),
        count=max(len(kinds), 1),  # The resolver holds an array of this length.
        registrations="\n".join(registrations) or "  (void)resolver;",
    )


def _prefix(header: Path) -> str:
    """Turn the file's stem into an identifier."""
    words = "_".join(re.findall("[A-Za-z0-9]+", header.stem))
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def _method(kind: str) -> str:
    return _IRREGULAR_METHODS.get(kind) or kind.title().replace("_", "")


def _interface(described: Mapping[str, Any]) -> Iterator[str]:
    for side in ("input", "output"):
        for position, tensor in enumerate(described[f"{side}s"]):
            line = f"// {side}({position}) is {_quoted(tensor['name'])}: {tensor['type']} {tensor['shape']}"
            if quantization := tensor.get("quantization"):
                line += f", scale {quantization['scale']}, zero point {quantization['zero_point']}"
            yield line


def _quoted(name: str) -> str:
    """Quote a name in ASCII on one line. Text must follow it, so that no backslash can continue the comment."""
    return json.dumps(name)
