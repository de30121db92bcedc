"""Writes outputs so that nothing is lost: whole or not at all, and never over a file that is not ours to replace.

Inside `guarding()`, whatever reads a file calls `note_read`, and whatever writes one calls `claim` or goes through
`draft_of`, which does. The second of two calls that mean the same file is refused, whichever comes first.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from encircle.errors import InvalidModelError, OptionError, OutputError

StrPath = str | os.PathLike[str]
_STANDARD_DESCRIPTORS = 3
_RECOGNIZED_BYTES = 1 << 16


class Use(NamedTuple):
    """Holds a file and what a run does with it. `real` and `inode` are the same under all of the file's names."""

    path: Path
    role: str
    real: str
    inode: tuple[int, int] | None

    @classmethod
    def of(cls, path: Path, role: str) -> "Use":
        try:
            status = path.stat()
            inode = (status.st_dev, status.st_ino) if status.st_ino else None
        except OSError:
            inode = None
        except ValueError:
            raise OptionError(f"no file can have the name {path}") from None
        return cls(path, role, os.path.normcase(os.path.realpath(path)), inode)

    def refuse_to_replace(self, other: "Use") -> None:
        if self.real == other.real or (self.inode and self.inode == other.inode):
            relation = "is"
        elif other.real.startswith(self.real + os.sep):
            relation = "holds"
        else:
            return
        raise OutputError(
            f"cannot write {self.path}: it {relation} {other.role} {other.path},"
            " and nothing may take the place of a model, an input or another output"
        )


@dataclass
class _Ledger:
    read: dict[Path, Use] = field(default_factory=dict)
    written: dict[Path, Use] = field(default_factory=dict)


class Watcher(Protocol):
    """Hears of each file that enters a ledger, and may refuse it. A build thus spans the ledgers of its conversions."""

    def on_read(self, use: Use) -> None: ...

    def on_claim(self, use: Use) -> None: ...


_ledger: ContextVar[_Ledger] = ContextVar("ledger")
_watcher: ContextVar[Watcher] = ContextVar("watcher")


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    with ExitStack() as cleanup:
        cleanup.callback(_watcher.reset, _watcher.set(watcher))
        yield


@contextmanager
def guarding() -> Iterator[None]:
    """Keep the ledger of one run: of a command, or of a call of a public function."""
    with ExitStack() as cleanup:
        # A file that took the number of a closed standard stream would get all that is printed there.
        for _ in range(_STANDARD_DESCRIPTORS):
            cleanup.enter_context(open(os.devnull, "r+b", buffering=0))
        cleanup.callback(_ledger.reset, _ledger.set(_Ledger()))
        yield


def note_read(*paths: Path) -> None:
    """Protect files that this run reads from all that it writes."""
    ledger = _ledger.get(_Ledger())
    for path in paths:
        if path not in ledger.read:
            use = ledger.read[path] = Use.of(path, "the source")
            for output in ledger.written.values():
                output.refuse_to_replace(use)
            if watcher := _watcher.get(None):
                watcher.on_read(use)


def claim(path: Path, role: str, is_ours: Callable[[Path], bool] | None = None) -> None:
    """Reserve `path` for what `role` names, such as "the header", unless this run has another use for that file.

    A side file, whose name the user never gave, comes with `is_ours`, which recognizes what an earlier run left there.
    """
    ledger, use = _ledger.get(_Ledger()), Use.of(path, role)
    if path in ledger.written and ledger.written[path].role == role:
        return
    for source in ledger.read.values():
        use.refuse_to_replace(source)
    for output in ledger.written.values():
        use.refuse_to_replace(output)
        output.refuse_to_replace(use)
    if is_ours and not may_replace(path, is_ours):
        raise OutputError(f"cannot write {role} {path}: what is there is not encircle's; move it, or rename the output")
    if watcher := _watcher.get(None):
        watcher.on_claim(use)
    ledger.written[path] = use


def may_replace(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Return whether `path` is absent, empty or recognized by `is_ours`. What cannot be read is not ours."""
    if not os.path.lexists(path):
        return True
    try:
        return (path.is_file() and not path.stat().st_size) or is_ours(path)
    except (OSError, InvalidModelError):
        return False


def starting_with(pattern: bytes) -> Callable[[Path], bool]:
    """Return a test of whether a file is regular and its first bytes match the regular expression."""

    def matches(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return re.match(pattern, file.read(_RECOGNIZED_BYTES)) is not None

    return matches


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's complaints about `path` into a refusal."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def refuse_irregular(path: Path) -> None:
    if path.name == ".." or os.path.isdir(path):
        raise OutputError(f"cannot write {path}: it is a folder, not a regular file")
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"cannot write {path}: it is not a regular file")


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a hidden file beside `path`. If the block ends well, it takes the name and mode of `path`."""
    refuse_irregular(path)
    if (ledger := _ledger.get(None)) and path not in ledger.written:
        claim(path, "the working file", is_ours=lambda _: False)
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".encircle-{os.urandom(6).hex()}{path.suffix}")
    with writing(path):
        try:
            draft.touch(exist_ok=False)
            yield draft
            with suppress(FileNotFoundError):
                draft.chmod(stat.S_IMODE(real.stat().st_mode))
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)


def filling(draft: Path) -> BinaryIO:
    """Open a new or empty file. It is not truncated, since ext4 would then wait for the disk when it is closed."""
    return open(draft, "wb", opener=lambda path, flags: os.open(path, flags & ~os.O_TRUNC, 0o666))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` if the block ends well."""
    with draft_of(path) as draft, filling(draft) as file:
        yield file


def is_utf8(path: StrPath) -> bool:
    """Return whether the path is spelled in UTF-8 on disk. ONNX and the runtimes take no other."""
    return os.fsencode(path) == os.fspath(path).encode(errors="replace")


def file_name(text: str) -> str:
    """Return a name that was read from a UTF-8 file in the form that system calls take, in any locale."""
    return os.fsdecode(text.encode())
