"""Runs a `Runner` in a child process, as `child.py MODEL RESULTS`.

It asks its parent for the runner, and then for the inputs of each run. It pickles each result into the file RESULTS.
"""

import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NEXT_MESSAGE = "encircle: send the next message"
CANNOT_LOAD = 3
CANNOT_RUN = 4
NOT_INSTALLED = 5


def receive() -> Any:
    """Return the parent's next message, or None after the last."""
    os.write(1, f"{NEXT_MESSAGE}\n".encode())  # One write keeps other threads' text out of the line.
    return pickle.load(sys.stdin.buffer)


def _in_utf8(model: Path, scratch: Path) -> str:
    """Return a path to the model that the runtimes take. It may be relative to a new working directory."""
    from encircle.files import is_utf8

    if is_utf8(model):
        return str(model)
    if not is_utf8(model.name):
        link = scratch / "model"
        link.symlink_to(model.absolute())
        model = link
    os.chdir(model.parent)
    return model.name


def main(model: str, results: str) -> int:
    failure, results = CANNOT_LOAD, os.path.abspath(results)

    def runs() -> Iterator[Any]:
        nonlocal failure
        failure = CANNOT_RUN  # A runner asks for inputs only when it has loaded the model.
        while (inputs := receive()) is not None:
            yield inputs

    try:
        with open(results, "wb") as file:
            for result in receive().run(_in_utf8(Path(model), Path(results).parent), runs()):
                pickle.dump(result, file, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # Each runtime raises classes of its own.
        print(" ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        return NOT_INSTALLED if isinstance(error, ImportError) else failure
    return 0


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))  # encircle may be on the parent's path without being installed.
    sys.exit(main(*sys.argv[1:]))
