"""Picks the runner for the files of a target."""

from encircle.runtimes.devices import Micro, Onert
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_gpu import Accelerator
from encircle.runtimes.runner import Runner
from encircle.targets.spec.target import TFLITE_IDENTIFIER, Target
from encircle.targets.workarounds import schedule


def runner_for(target: Target) -> Runner:
    match target.runtime:
        case "onert":
            return Onert()
        case "gpu":
            return Accelerator(may_be_half=target.tensors.half_precision)
        case "micro":
            return Micro()
    return litert_for(target)


def litert_for(target: Target) -> LiteRT:
    """Return LiteRT, with XNNPACK only if the file is TFLite and was made to avoid XNNPACK's faults."""
    avoids_faults = any(schedule.ALL[name].consumer is schedule.Consumer.XNNPACK for name in target.workarounds)
    return LiteRT(xnnpack=avoids_faults and target.identifier == TFLITE_IDENTIFIER)
