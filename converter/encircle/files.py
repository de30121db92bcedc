"""Writing outputs so that nothing is lost: whole or not at all, and never over a source."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from encircle.errors import OutputError

StrPath = str | os.PathLike[str]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's complaints about `path` into a refusal."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def refuse_folder(path: Path) -> None:
    if path.name == ".." or os.path.isdir(path):
        raise OutputError(f"cannot write {path}: it is a folder, not a regular file")


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A file name beside `path`, with its suffix. If the block ends well, it takes the place and mode of `path`."""
    refuse_folder(path)
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".encircle-{os.urandom(6).hex()}{path.suffix}")
    with writing(path):
        if real.exists() and not real.is_file():
            raise OutputError(f"cannot write {path}: it is not a regular file")
        draft.touch(exist_ok=False)
        try:
            yield draft
            with suppress(FileNotFoundError):
                draft.chmod(stat.S_IMODE(real.stat().st_mode))
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)


def filling(draft: Path) -> BinaryIO:
    """Opens a new or empty file. It is not truncated, since ext4 would then wait for the disk when it is closed."""
    return open(draft, "wb", opener=lambda path, flags: os.open(path, flags & ~os.O_TRUNC, 0o666))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path` if the block ends well."""
    with draft_of(path) as draft, filling(draft) as file:
        yield file


def protect(sources: Iterable[Path], *outputs: Path) -> None:
    """Refuse if one of `outputs` is one of `sources`, under any name."""
    for source in filter(os.path.exists, sources):
        for output in filter(os.path.exists, outputs):
            if output.samefile(source):
                raise OutputError(f"cannot write {output}: it is the source {source}; choose another output")
