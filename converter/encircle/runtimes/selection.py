"""Picks the runner for the files of a target."""

from encircle.runtimes.browser import Browser
from encircle.runtimes.compiled_model import Compiled
from encircle.runtimes.devices import Micro, Onert
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_gpu import Accelerator
from encircle.runtimes.runner import Runner
from encircle.targets.spec.target import TFLITE_IDENTIFIER, Target
from encircle.targets.workarounds import schedule
from encircle.targets.workarounds.compiled_model import compiled_model_outputs


def runner_for(target: Target) -> Runner:
    match target.runtime:
        case "onert":
            return Onert()
        case "gpu":
            return Accelerator(may_be_half=target.tensors.half_precision)
        case "web":
            return Browser()
        case "micro":
            return Micro()
    interpreter = litert_for(target)
    return Compiled() if interpreter.xnnpack and compiled_model_outputs.__name__ in target.workarounds else interpreter


def litert_for(target: Target) -> LiteRT:
    """Return LiteRT, with XNNPACK only if the file is TFLite and was made to avoid XNNPACK's faults."""
    avoids_faults = any(schedule.ALL[name].consumer is schedule.Consumer.XNNPACK for name in target.workarounds)
    return LiteRT(xnnpack=avoids_faults and target.identifier == TFLITE_IDENTIFIER)
