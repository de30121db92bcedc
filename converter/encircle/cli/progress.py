"""One line on the terminal that says which stage a long conversion has reached."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE = 1.5
"""Seconds before anything is shown: most conversions are over by then."""


class _StageLine(logging.Handler):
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
