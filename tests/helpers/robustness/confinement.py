"""Calls a function in a forked child with little memory and time, and tells how it ended."""

import faulthandler
import os
import pickle
import resource
import signal
import traceback
from pathlib import Path
from typing import NamedTuple

from encircle import ConversionError
from encircle.errors import InternalError

MEMORY_BYTES = 2 << 30
CPU_SECONDS = 20


class Ending(NamedTuple):
    """`kind` is "done" with the result as `detail`, or "refused", "traceback", "hang" or "crash" with a message."""

    kind: str
    detail: object


def confined(function, *arguments, seconds=CPU_SECONDS):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            _confine(seconds)
            with open(writing, "wb") as pipe:
                pickle.dump(attempt(function, *arguments), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -status in (signal.SIGXCPU, signal.SIGALRM):
        return Ending("hang", f"no end after {seconds} s")
    return Ending("crash", f"exit status {status}") if status or not answer else pickle.loads(answer)


def attempt(function, *arguments):
    try:
        return Ending("done", function(*arguments))
    except InternalError as error:
        return Ending("traceback", str(error)[:300])
    except ConversionError as error:
        return Ending("refused", str(error))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Ending("traceback", f"{Path(frame.filename).name}:{frame.lineno}: {error!r}"[:300])


def _confine(seconds):
    """Time is counted on the CPU, as the machine may be busy. The alarm ends a child that only waits."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(30 * seconds)
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the runtimes' chatter
