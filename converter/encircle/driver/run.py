"""Records one conversion: its log file, the times of its stages, and its notes."""

import copy
import itertools
import logging
import os
import platform
import shlex
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from encircle.driver.boundary import only_refusals
from encircle.errors import ConversionError, InternalError, OutputError, is_warning, one_line
from encircle.files import StrPath, claim, may_replace, starting_with, writing
from encircle.options import Options
from encircle.report.summary import labelled_note
from encircle.version import __version__

logger = logging.getLogger("encircle")
# A log starts with the version. Those of release 0.1.0 may start with an early refusal or a line of one-import-onnx.
_starts_as_a_log = starting_with(
    rb"encircle \S+, Python |(refused|stopped): .*\n\Z|note: --(input_arrays|output_arrays|force_ext)"
    rb"|\$ .*one-import-onnx-ext|Traceback .*\n(.*\n)*refused: this is a bug in encircle"
)


def log_path(output: Path, number: int = 0) -> Path:
    return Path(f"{output}.{number}.log" if number else f"{output}.log")


def open_log(output: Path) -> tuple[Path, BinaryIO]:
    """Open `<output>.log`. If that is a link or someone else's file, `<output>.1.log` is next, and so on."""
    names = (log_path(output, number) for number in itertools.count())
    if not os.path.islink(log_path(output)):
        claim(log_path(output), "the log")
    path = next(path for path in names if not os.path.islink(path) and may_replace(path, _starts_as_a_log))
    claim(path, "the log")
    with writing(output):
        if path.exists() and path.stat().st_nlink > 1:
            path.unlink()  # The file's other names keep the earlier log.
        # It is unbuffered, so that closing cannot fail. It appends, since an extension may write to the same log.
        flags = os.O_TRUNC | getattr(os, "O_NOFOLLOW", 0)
        return path, open(path, "ab", buffering=0, opener=lambda name, usual: os.open(name, usual | flags, 0o666))


class Run:
    """Holds the options, notes and times of a conversion. Its log goes to `<output>.log` and the `encircle` logger."""

    def __init__(self, output: Path, options: Options, cleanup: ExitStack) -> None:
        self.output = output
        self.options = options
        self.stages: dict[str, float] = {}
        self.notes: list[str] = []
        self.log_path, log_file = open_log(output)
        self._log_file = cleanup.enter_context(log_file)
        self._cleanup = cleanup

    def for_signature(self, name: str, options: Options) -> "Run":
        """Return a run with its own notes and options, which shares the log and the times of the stages."""
        own = copy.copy(self)
        own.options, own.notes = options, []
        own.output = self.output.with_name(f"{self.output.name}.{name}")  # --save-intermediate names its files so.
        return own

    def log(self, line: str) -> None:
        line = one_line(line.expandtabs())
        logger.debug("%s", line)
        with writing(self.log_path):
            self._log_file.write(f"{line}\n".encode())

    def note(self, text: str) -> None:
        """Say something in the summary and the report. A `Caution` is a warning."""
        if text not in self.notes:
            self.notes.append(text)
            self.log(labelled_note(text, is_warning(text)))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        logger.info("%s", name, extra={"stage": name})
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self.stages[name] = self.stages.get(name, 0) + seconds
            self.log(f"stage {name}: {seconds:.3f} s")

    def run_child(self, name: str, command: Sequence[StrPath], relay: Callable[[str], None] | None = None) -> None:
        """Run the stage `name` as another process. Each line that it prints goes to the log, and to `relay`."""
        from encircle.runtimes.process import StageExitError, run_process

        def on_line(line: str) -> None:
            self.log(line)
            if relay:
                relay(line)

        with self.stage(name):
            self.log(f"$ {shlex.join(map(str, command))}")
            ending = run_process(command, self.scratch, on_line)
        if ending.code:
            error = StageExitError(f"stage {name} {ending}; see {self.log_path}")
            error.exit_code = ending.code if ending.code > 0 else 128 - ending.code
            raise error

    @cached_property
    def scratch(self) -> Path:
        """A temporary folder, which is removed when the run ends."""
        import tempfile

        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="encircle-")))


class DryRun(Run):
    """A run that writes no file, not even a log."""

    def __init__(self, options: Options) -> None:
        self.output, self.options = Path("model"), options
        self.stages, self.notes = {}, []

    def log(self, line: str) -> None:
        pass


@contextmanager
def start_run(output: Path, options: Options) -> Iterator[Run]:
    """Open the log, and end it with the outcome."""
    with ExitStack() as cleanup:
        run = Run(output, options, cleanup)
        run.log(f"encircle {__version__}, Python {platform.python_version()}")
        if run.log_path != log_path(output):
            run.note(f"{log_path(output)} is a link or no log of encircle's, so the log is {run.log_path}")
        try:
            with only_refusals():
                yield run
        except BaseException as error:
            with suppress(OutputError):  # A full disk must not hide the first cause.
                if isinstance(error, InternalError):
                    for line in "".join(traceback.format_exception(error)).splitlines():
                        run.log(line)
                run.log(f"refused: {error}" if isinstance(error, ConversionError) else f"stopped: {error!r}")
            raise
        run.log("done")
