"""Starts a child process, relays its lines and says how it ended. encircle starts no process in another way."""

import os
import pickle
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from encircle.errors import StageError
from encircle.files import StrPath
from encircle.runtimes.child import NEXT_MESSAGE

_EXCEPTION_LINE = re.compile(r"\s*(?:\w+\.)*(\w*(?:Error|Exception|Exhausted)\w*: .*)")
_SECONDS_TO_CLEAN_UP = 5
_FOLDER_OF_A_FILE = re.compile(
    r"(?<![\w.:/-])(?:/[^\s/'\"]+)+/(?=[\w.-]+\.(?:cc|cpp|h|py|so|onnx|data|tflite|circle)\b)"
)
"""A runtime's words go into reports, which hold neither our temporary folders nor those in which it was built."""
_LINES_KEPT = 2
_LONGEST_CAUSE = 300


@dataclass
class Ending:
    """How a process ended. `code` is negative for a signal. `exception` is the last line that looked like one."""

    code: int = 0
    last_lines: list[str] = field(default_factory=list)
    exception: str = ""

    def remember(self, line: str) -> None:
        line = _FOLDER_OF_A_FILE.sub("", line)
        if line.strip():
            self.last_lines = [*self.last_lines, line.strip()][-_LINES_KEPT:]
        if match := _EXCEPTION_LINE.match(line):
            self.exception = match[1]

    def last_words(self, line_count: int = 1) -> str:
        return "; ".join(self.last_lines[-line_count:])[:_LONGEST_CAUSE] or "it printed nothing"

    @property
    def signal_text(self) -> str:
        hint = ", perhaps for lack of memory" if self.code == -signal.SIGKILL else ""
        return f"signal {-self.code} ({signal.strsignal(-self.code)}){hint}"

    def __str__(self) -> str:
        if self.code < 0:
            return f"was killed by {self.signal_text}"
        return f"failed with exit code {self.code}: {self.exception[:_LONGEST_CAUSE] or self.last_words()}"


class StageExitError(StageError):
    """A stage's process ended badly. `exit_code` is as a shell would report it."""

    exit_code = 1


def run_process(
    command: Sequence[StrPath], scratch: Path, on_line: Callable[[str], None], messages: Iterable[object] | None = None
) -> Ending:
    """Run `command` to its end, and give `on_line` each line that it prints. The process never outlives the call.

    Its temporary files go to `scratch`. Each of `messages` is made and sent only when the process asks for the next,
    as `child.receive` does, so neither side holds more than one and no pipe fills up.
    """
    ending, pending = Ending(), iter(messages or ())
    with _start(command, scratch, takes_messages=messages is not None) as process:
        try:
            for printed in process.stdout or ():
                line = printed.decode(errors="backslashreplace").rstrip()
                if process.stdin and line.endswith(NEXT_MESSAGE):
                    _send_next(process.stdin, pending)
                else:
                    ending.remember(line)
                    on_line(line)
            ending.code = process.wait()
        finally:
            _stop(process)
    return ending


@contextmanager
def running(command: Sequence[StrPath], scratch: Path, on_end: Callable[[Ending], None]) -> Iterator[None]:
    """Let `command` run for as long as the block does. `on_end` is called from another thread when it ends."""

    def watch() -> None:
        ending = Ending()
        assert process.stdout
        with process.stdout:
            for printed in process.stdout:
                ending.remember(printed.decode(errors="backslashreplace"))
        ending.code = process.wait()
        on_end(ending)

    process = _start(command, scratch, takes_messages=False)
    try:
        threading.Thread(target=watch, daemon=True).start()
        yield
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # An extension has drafts and children of its own to remove.
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_CLEAN_UP)
    process.kill()
    process.wait()
    if process.stdin:
        with suppress(BrokenPipeError):  # Closing flushes what a dead process did not read.
            process.stdin.close()


def _start(command: Sequence[StrPath], scratch: Path, *, takes_messages: bool) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE if takes_messages else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise StageError(f"cannot start {command[0]}: {error.strerror}") from error


def _send_next(pipe: IO[bytes], pending: Iterator[object]) -> None:
    """Send the next message, or None if no message is left."""
    message = next(pending, None)
    with suppress(BrokenPipeError):  # The process has died, and its exit code will say why.
        pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
        pipe.flush()
