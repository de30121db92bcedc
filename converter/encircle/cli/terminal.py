"""Prepares a command's process: its standard streams, its signals, and the line that shows progress."""

import errno
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from encircle.files import guarding

_STOPPING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_NO_READER = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)
PATIENCE = 1.5
"""No progress is shown for so many seconds, since most conversions are over by then."""


class _Outlet:
    """Wraps a text stream. It escapes what the encoding lacks, and falls silent when its reader has gone."""

    def __init__(self, stream: TextIO, *, holds_results: bool) -> None:
        self._stream = stream
        self._holds_results = holds_results

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:  # Python flushes the stream once more as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_results and error.errno not in _NO_READER:
                raise
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def as_a_command() -> Iterator[None]:
    """Give a command's `main` standard streams that cannot fail it, and signals that let it clean up."""
    for number in (getattr(signal, name) for name in _STOPPING_SIGNALS if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, _interrupt)
    with guarding(), ExitStack() as streams:
        nowhere = streams.enter_context(open(os.devnull, "w", encoding="utf-8"))
        streams.enter_context(redirect_stdout(cast(TextIO, _Outlet(sys.stdout or nowhere, holds_results=True))))
        streams.enter_context(redirect_stderr(cast(TextIO, _Outlet(sys.stderr or nowhere, holds_results=False))))
        yield


def _interrupt(number: int, frame: object) -> None:
    """Unwind the run, which removes its drafts and ends its children. A second signal must not cut that short."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if error is None:
        raise KeyboardInterrupt


class _StageLine(logging.Handler):
    """Shows on one line which stage a long conversion has reached."""

    def __init__(self) -> None:
        super().__init__()
        self.text, self.width, self.visible = "", 0, False

    def emit(self, record: logging.LogRecord) -> None:
        if stage := getattr(record, "stage", None):
            self.text = f"encircle: {stage} ..."
            self.draw()

    def reveal(self) -> None:
        self.visible = True
        self.draw()

    def draw(self) -> None:
        if self.visible:
            self.width = max(self.width, len(self.text))
            print(self.text.ljust(self.width), end="\r", file=sys.stderr, flush=True)


@contextmanager
def stage_display(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    line, logger = _StageLine(), logging.getLogger("encircle")
    timer = threading.Timer(PATIENCE, line.reveal)
    logger.addHandler(line)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        logger.removeHandler(line)
        line.text = ""
        line.draw()
