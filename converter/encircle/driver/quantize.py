"""Refuses a --quantize that cannot work, before the model is read."""

from encircle.errors import OptionError, UnsupportedError
from encircle.ir.dtypes import INT8, INT16
from encircle.options import Options
from encircle.quantization.weights.modes import takes_weight_mode
from encircle.runtimes.samples import check_source
from encircle.targets.spec.target import Target


def check_quantization(options: Options, target: Target) -> None:
    mode = options.quantize
    if options.calibration is not None and not (options.calibrates or mode == "int4"):
        raise OptionError("--calibration needs --quantize int8, int16x8, mixed or int4")
    if options.keep_float and (not mode or options.route != "direct"):
        raise OptionError("--keep-float needs --quantize, and --route direct, which keeps the names of nodes")
    if options.calibrates and options.calibration is None:
        raise OptionError(f"--quantize {mode} needs --calibration: real inputs, from which the scales are measured")
    if options.calibration is not None:
        check_source(options.calibration, "--calibration")
    if mode and not (takes_weight_mode(target, mode) if options.rounds_weights else _has_integers(target, mode)):
        raise UnsupportedError(f"target {target.name} has no kernels for --quantize {mode}")


def _has_integers(target: Target, mode: str) -> bool:
    return target.host.takes_quantized("DEQUANTIZE", INT16 if mode in ("int16x8", "mixed") else INT8)
