"""Putting a SavedModel folder in its place: whole or not at all, and never over other files."""

import os
import shutil
import tempfile
from pathlib import Path

from encircle.errors import OutputError
from encircle.files import writing

MARK = "encircle.txt"
"""The file that tells a SavedModel which --save-intermediate kept from one of the user's."""
_SAVED_MODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets", MARK}


def check_replaceable(folder: Path) -> None:
    """Refuse unless `folder` is absent or holds nothing but a SavedModel."""
    with writing(folder):
        strangers = sorted(set(os.listdir(folder)) - _SAVED_MODEL_ENTRIES) if folder.exists() else []
    if strangers:
        raise OutputError(f"cannot write {folder}: it holds {strangers[0]}, which is no part of a SavedModel")


def publish_saved_model(finished: Path, folder: Path) -> None:
    """Copy a SavedModel to `folder`. One that is there gives way only when the copy is complete."""
    check_replaceable(folder)
    real = Path(os.path.realpath(folder))
    with writing(folder), tempfile.TemporaryDirectory(prefix=".encircle-", dir=real.parent) as beside:
        draft, previous = Path(beside, "draft"), Path(beside, "previous")
        shutil.copytree(finished, draft)
        try:
            if real.exists():
                real.rename(previous)
            draft.rename(real)
        finally:
            if previous.exists() and not real.exists():
                previous.rename(real)
