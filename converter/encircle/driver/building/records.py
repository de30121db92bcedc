"""Remembers what each output was built from, by content, and tells whether it is still up to date."""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from encircle.driver.building.settings import Settings
from encircle.errors import OutputError
from encircle.files import claim, replacing, starting_with

PACKAGE = Path(__file__).parents[2]
_LIBRARIES = ("ai-edge-litert", "circle-schema", "flatbuffers", "numpy", "onnx", "onnxruntime", "pillow", "soundfile")
_MARK = "encircle_build"


class Record(NamedTuple):
    """Describes a conversion that succeeded. Its paths start at the folder of the settings, which may thus move."""

    request: str
    """It is the digest of the settings and of the program."""
    read: dict[str, str]
    written: dict[str, str]
    """Both map a path to the digest of its content."""
    report: dict[str, Any]
    inconclusive: str | None


def digest_of(path: Path, *, with_contents: bool = False) -> str:
    """Return the digest of a file. That of a folder covers the files in it only `with_contents`."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        if path.is_dir():
            return _digest_of_files(path, path.rglob("*") if with_contents else ())
        if not path.exists():
            return "absent"
    except (OSError, ValueError):
        pass
    return os.urandom(16).hex()  # Nothing is known of a pipe or an unreadable file, so it never equals itself.


def _digest_of_files(folder: Path, paths: Iterable[Path]) -> str:
    return _digest_of_json([(str(path.relative_to(folder)), digest_of(path)) for path in sorted(paths)])


def _digest_of_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def _digest_of_the_program() -> str:
    """An install from git changes without a new release number, so the code itself counts."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    code = (path for path in PACKAGE.rglob("*.*") if path.suffix != ".pyc")
    return _digest_of_json([versions, _digest_of_files(PACKAGE, code)])


class Records:
    """Keeps the records of one file of settings in a hidden file beside it. To lose that costs only time."""

    def __init__(self, settings_file: Path) -> None:
        self.folder = settings_file.parent
        self.path = self.folder / f".{settings_file.name}.built"
        claim(self.path, "the record of builds", starting_with(b'{"%b"' % _MARK.encode()))
        self._records = self._load()
        self._program = _digest_of_the_program()
        self._digests: dict[str, str] = {}

    def request_for(self, settings: Settings, inputs: Iterable[Path]) -> str:
        """Return the digest of what is asked for. The names of the `inputs` show a new file among the samples."""
        return _digest_of_json([self._program, settings, [os.path.relpath(path, self.folder) for path in inputs]])

    def last(self, name: str) -> Record | None:
        return self._records.get(name)

    def is_current(self, record: Record, request: str) -> bool:
        return record.request == request and self._is_intact(record) and all(map(self._is_same, record.read.items()))

    def _is_intact(self, record: Record) -> bool:
        found = {name: digest_of(self.folder / name, with_contents=True) for name in record.written}
        return found == record.written

    def _is_same(self, read: tuple[str, str]) -> bool:
        name, digest = read
        if name not in self._digests:  # Most outputs read the same model and samples.
            self._digests[name] = digest_of(self.folder / name)
        return self._digests[name] == digest

    def keep(self, name: str, record: Record) -> None:
        self._records = self._load() | {name: record}  # Another build may have added its outputs meanwhile.
        content = {_MARK: {name: each._asdict() for name, each in self._records.items()}}
        with suppress(OutputError), replacing(self.path) as file:  # The settings may lie in a read-only folder.
            file.write(json.dumps(content).encode())

    def _load(self) -> dict[str, Record]:
        try:
            stored = json.loads(self.path.read_bytes())[_MARK]
            return {name: Record(**fields) for name, fields in stored.items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}
