"""Shows how far a pass through the samples has come, and how long the rest will take."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Sample = TypeVar("Sample")
PATIENCE = 0.3
"""A pass that ends within so many seconds shows no bar."""


def with_progress(label: str, read: Callable[[], Iterable[Sample]], total: int | None = None) -> Iterator[Sample]:
    """Yield what `read` gives, with a bar if stderr is a terminal and the logger `encircle` is at level INFO.

    Without a `total`, the bar needs a first reading to count the samples.
    """
    if not (logging.getLogger("encircle").isEnabledFor(logging.INFO) and sys.stderr and sys.stderr.isatty()):
        yield from read()
        return
    from tqdm import tqdm

    count = sum(1 for _ in read()) if total is None else total
    yield from tqdm(read(), desc=label, total=count, unit="sample", leave=False, delay=PATIENCE)
