"""A file for the GPU is judged twice: in float32, and in float16, which is what an app gets unless it asks."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_gpu import SOFTWARE_DRIVER, Accelerator, NoAdapterError
from encircle.runtimes.runner import Runner

if TYPE_CHECKING:
    from encircle.verification.verdict import Verdict

_ADVICE = (
    "float16 holds three digits and ends at 65,504. The file is right in float32, so force that in the app "
    "(enforce_f32), and verify it for a target file with tensors.half_precision = false"
)


def judge_without_gpu(judge_on: Callable[[Runner], "Verdict"]) -> "Verdict":
    """The CPU can show that a file is wrong, but not that the GPU computes it rightly."""
    verdict = judge_on(LiteRT(xnnpack=True))
    verdict.inconclusive = f"the GPU was not tried, as no adapter was found. For a software driver: {SOFTWARE_DRIVER}"
    verdict.notes.append(verdict.inconclusive)
    return verdict


def judge_on_gpu(accelerator: Accelerator, judge_on: Callable[[Runner], "Verdict"]) -> "Verdict":
    try:
        verdict = judge_on(accelerator)
    except NoAdapterError:
        return judge_without_gpu(judge_on)
    if verdict.failure or verdict.inconclusive or not accelerator.may_be_half:
        return verdict
    halved = judge_on(Accelerator(half=True))
    if halved.failure:
        halved.failure = f"in float16, {halved.failure}; {_ADVICE}"
        return halved
    verdict.runtime = f"{accelerator.title} (in float32 and float16)"
    amounts = {name: each.snr for name, each in halved.outputs.items() if name not in halved.decisions}
    if math.isfinite(least := min(amounts.values(), default=math.inf)):
        verdict.notes.append(f"in float16 the outputs keep {least:.1f} dB of SQNR or more")
    verdict.notes += [f"in float16, {note}" for note in halved.notes if note not in verdict.notes]
    return verdict
