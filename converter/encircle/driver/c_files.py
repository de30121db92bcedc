"""Writes an output that ends in .cc, and the header beside it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from encircle.backends.c_source import ETHOS_U, HEADER_START, header_text, included_name, write_array
from encircle.backends.flatbuffer.arena import read_allocation
from encircle.backends.flatbuffer.describe import describe
from encircle.errors import OutputError, UnsupportedError
from encircle.files import claim, draft_of, refuse_irregular, starting_with
from encircle.targets.spec.target import Target


def _claim_header(output: Path) -> Path:
    header = output.with_suffix(".h")
    name = included_name(header).encode(errors="replace").decode()
    if not name.isprintable() or not {'"', "\\"}.isdisjoint(name):
        raise OutputError(f"cannot write {output}: C++ cannot include a header of that name")
    refuse_irregular(header)
    claim(header, "the header", starting_with(HEADER_START))
    return header


@contextmanager
def c_files(output: Path) -> Iterator[Callable[[Path, int | None], None]]:
    """Yield a function that embeds a TFLite file and its arena's size. Both files appear if the block ends well."""
    header = _claim_header(output)
    with draft_of(output) as source_draft, draft_of(header) as header_draft:

        def write(model: Path, arena_bytes: int | None) -> None:
            header_draft.write_text(header_text(model, header, arena_bytes), encoding="utf-8")
            with source_draft.open("w", encoding="utf-8", errors="surrogateescape") as file:
                write_array(model, file, header)

        yield write


def embed(source: Path, output: Path, target: Target) -> None:
    """Write a finished file, such as Vela's, as C++. Its arena is stated if the needs of all its kernels are known."""
    described = describe(source)
    if described["format"] != "tflite":
        raise UnsupportedError(f"{source} is no TFLite file; rewrite it as a .tflite first")
    if lacking := [name for name in described["operators"] if name not in (*target.operators, ETHOS_U)]:
        raise UnsupportedError(f"target '{target.name}' has no {', '.join(lacking)}")
    try:
        arena_bytes = read_allocation(source).size()
    except UnsupportedError:
        arena_bytes = None
    with c_files(output) as write:
        write(source, arena_bytes)
