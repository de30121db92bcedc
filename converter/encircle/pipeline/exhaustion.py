"""Running out of memory or of stack is a refusal like any other."""

from collections.abc import Iterator
from contextlib import contextmanager

from encircle.errors import UnsupportedError


@contextmanager
def refusing_exhaustion() -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except MemoryError:
        raise UnsupportedError("the model needs more memory than there is") from None
    except RecursionError:
        raise UnsupportedError("the model's subgraphs or size arithmetic are nested too deeply") from None
