"""Files that travel with a model, such as its labels, in a zip archive behind the flatbuffer."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from encircle.errors import InvalidModelError, UnsupportedError

LABEL_FILE = "labels.txt"
MOST_BYTES = 64 << 20


def append_files(file: BinaryIO, contents: Mapping[str, bytes]) -> None:
    """Uncompressed, since readers map them in place, and with no date or system of this run."""
    if not contents:
        return
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in contents.items():
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16
            archive.writestr(member, content)


def packed_files(path: Path) -> dict[str, bytes]:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):  # most models have no archive
        return {}
    with archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise UnsupportedError(f"the files packed into {path} pass the limit of {MOST_BYTES >> 20} MiB")
        try:
            return {member.filename: archive.open(member).read(member.file_size) for member in archive.infolist()}
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError, OSError) as error:
            raise InvalidModelError(f"the files packed into {path} are corrupted") from error
