"""An output that ends in .cc, and the header beside it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from encircle.backends.c_source import ETHOS_U, header_text, write_array
from encircle.backends.flatbuffer.describe import describe
from encircle.errors import OutputError, UnsupportedError
from encircle.files import draft_of, protect
from encircle.targets.target import Target


@contextmanager
def c_files(output: Path, sources: Iterable[Path]) -> Iterator[Callable[[Path, int | None], None]]:
    """Gives a function that takes a TFLite file and its arena's size. Both files appear if the block ends well."""
    header = output.with_suffix(".h")
    if not header.name.isprintable() or not {'"', "\\"}.isdisjoint(header.name):
        raise OutputError(f"cannot write {output}: C++ cannot include a header of that name")
    protect([*sources, output], header)
    with draft_of(output) as source_draft, draft_of(header) as header_draft:

        def write(model: Path, arena_bytes: int | None) -> None:
            header_draft.write_text(header_text(model, header, arena_bytes), encoding="utf-8")
            with source_draft.open("w", encoding="utf-8") as file:
                write_array(model, file, header)

        yield write


def embed(source: Path, output: Path, target: Target) -> None:
    """A finished file, such as Vela's. Its arena is not measured, since the host has no NPU."""
    protect([source], output)
    described = describe(source)
    if described["format"] != "tflite":
        raise UnsupportedError(f"{source} is no TFLite file; rewrite it as a .tflite first")
    if lacking := [name for name in described["operators"] if name not in (*target.operators, ETHOS_U)]:
        raise UnsupportedError(f"target '{target.name}' has no {', '.join(lacking)}")
    with c_files(output, [source]) as write:
        write(source, None)
