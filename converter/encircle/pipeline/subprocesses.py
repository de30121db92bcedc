"""Running a stage in another process, with its command line and all its output in the log."""

import os
import re
import shlex
import signal
import subprocess
from collections.abc import Callable, Sequence

from encircle.errors import StageError
from encircle.files import StrPath
from encircle.pipeline.run import Run, log_path

_EXCEPTION_LINE = re.compile(r"\s*(?:\w+\.)*(\w*(?:Error|Exception|Exhausted)\w*: .*)")
_LONGEST_CAUSE = 300


class StageExitError(StageError):
    """A stage's process ended badly. `exit_code` is as a shell would report it."""

    exit_code = 1


def run_stage(run: Run, name: str, command: Sequence[StrPath], relay: Callable[[str], None] | None = None) -> None:
    """Run `command` to its end, and give `relay` each line that it prints. The process never outlives the call."""
    words = [os.fspath(word) for word in command]
    # TensorFlow leaves temporary files behind; in the scratch folder they go with the run.
    environment = os.environ | {"TMPDIR": str(run.scratch), "PYTHONUNBUFFERED": "1"}
    last_line = exception = ""
    with run.stage(name):
        run.log(f"$ {shlex.join(words)}")
        with _start(name, words, environment) as process:
            try:
                for line in process.stdout or ():
                    run.log(line.rstrip())
                    if relay:
                        relay(line.rstrip())
                    last_line = line.strip() or last_line
                    if match := _EXCEPTION_LINE.match(line):
                        exception = match[1]
                process.wait()
            finally:
                process.kill()
                process.wait()
    if process.returncode:
        raise _failure(run, name, process.returncode, exception or last_line)


def _start(name: str, words: list[str], environment: dict[str, str]) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            words,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
        )
    except OSError as error:
        raise StageError(f"stage {name} cannot start {words[0]}: {error.strerror}") from error


def _failure(run: Run, name: str, code: int, complaint: str) -> StageExitError:
    if code < 0:
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        cause = f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
    else:
        cause = f"failed with exit code {code}: {complaint[:_LONGEST_CAUSE] or 'it printed nothing'}"
    error = StageExitError(f"stage {name} {cause}; see {log_path(run.output)}")
    error.exit_code = code if code > 0 else 128 - code
    return error
