"""An output that ends in .cc, and the header beside it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from encircle.backends.c_source import header_text, write_array
from encircle.errors import OutputError
from encircle.files import draft_of, protect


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
