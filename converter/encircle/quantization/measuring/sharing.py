"""Lets the conversions of one build share their measurements.

A measurement is known by all that its process is given: the model, the statistics and the samples. So a shared one is
the very one that the conversion would have made, and sharing changes no byte of any output.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from encircle.files import writing

Result = TypeVar("Result")
_MOST_BYTES = 1 << 30
"""Once the folder holds so much, nothing is added, since it may lie in memory."""
_folder: ContextVar[Path] = ContextVar("folder of shared measurements")


@contextmanager
def sharing_in(folder: Path) -> Iterator[None]:
    """Share the block's measurements with the other processes that name this folder, which must be private."""
    folder.mkdir(exist_ok=True)
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def measured_once(model: Path, describe_inputs: Callable[[], object], measure: Callable[[], Result]) -> Result:
    """Return `measure()`, or what another process got for the same model and inputs. Wait for one that is at it."""
    if (folder := _folder.get(None)) is None:
        return measure()
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(pickle.dumps(describe_inputs()))
    stored = folder / f"{digest.hexdigest()}.result"
    with _locked(stored.with_suffix(".lock")):
        if stored.exists():
            with stored.open("rb") as file:
                result: Result = pickle.load(file)
        else:
            result = measure()
            _store(result, stored)
    return result


def _store(result: object, path: Path) -> None:
    draft = path.with_suffix(".draft")
    with suppress(OSError):  # On a full disk, the others measure for themselves.
        if sum(each.stat().st_size for each in path.parent.glob("*.result")) < _MOST_BYTES:
            with draft.open("xb") as file:
                pickle.dump(result, file, pickle.HIGHEST_PROTOCOL)
            draft.replace(path)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system lifts the lock if its process dies. Windows has none, so two processes may both measure there."""
    with writing(path):
        file = path.open("ab")
    with file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield
