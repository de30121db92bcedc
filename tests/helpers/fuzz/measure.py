"""How far a converted file may be from the truth. This is the only tolerance of the random graphs.

The truth is the graph's value in float64. Each element of a result may differ from it by MULTIPLE times the error that
onnxruntime makes in that element, unoptimized and in float32. One run may be exact by luck, so the error is the largest
of RUNS runs, and at least one ulp. The first run is plain. In the others, each node rounds differently:

- A node that only moves or selects numbers stays exact.
- Add, Sub, Mul and Div move a result by up to one ulp, but only where it is inexact. So `x - mean` stays exact for an
  `x` near the mean, and a file that loses those digits fails.
- Any other node moves its operands and its results by up to one ulp, which stands for another order of summing, or for
  another approximation of a function. Constants that are whole numbers stay, since an exponent must.
- Elu and Mish of a negative number move by half an ulp of 1. They are defined by `exp(x) - 1` and `1 + exp(x)`, and
  onnxruntime's Elu and Sigmoid are no better than that.

Integers and truth values must be equal. That is fair because a graph gets no node at which MULTIPLE times the error of
the operands could flip a result, or cross a kink or a pole. Nor does it get one whose result is mostly error.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from helpers.fuzz import float64
from helpers.fuzz.nodes import session_for

MULTIPLE = 8
RUNS = 12
MOST_ERROR = 0.002
"""A result is mostly error from this share of its largest element on. This also keeps out a wrong float64 value."""
MOST_VALUES = 5_000

ROUNDED_ONCE = {"Add", "Sub", "Mul", "Div"}
EXACT = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "SpaceToDepth", "DepthToSpace", "Shape"),
    *("Slice", "Split", "Concat", "Pad", "Tile", "Expand", "Gather", "GatherElements", "Where", "Cast", "Range"),
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Relu", "Clip", "Max", "Min", "ReduceMax", "ReduceMin"),
    *("MaxPool", "GlobalMaxPool", "TopK", "ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "Equal"),
}
_FLOAT32 = np.finfo(np.float32)


class Unfit(Exception):
    """This node cannot be added here."""


@dataclass(frozen=True)
class Measured:
    """A tensor's `truth`, and its value in each of onnxruntime's `runs`, which are stacked."""

    truth: np.ndarray
    runs: np.ndarray

    @classmethod
    def given(cls, array):
        return cls(float64.widened(array), np.stack([array] * RUNS))

    @property
    def plain(self):
        return self.runs[0, ...]

    @property
    def is_float(self):
        return self.runs.dtype.kind == "f"

    @cached_property
    def allowed(self):
        if not self.is_float:
            return np.zeros(self.truth.shape)
        return MULTIPLE * np.maximum(self.distance(self.runs).max(0), _ulp(self.truth))

    @np.errstate(invalid="ignore")
    def distance(self, array):
        return np.where(array == self.truth, 0, np.abs(array.astype(float) - self.truth))

    @np.errstate(invalid="ignore", over="ignore")
    def magnified(self):
        """The runs, with MULTIPLE times their errors."""
        if not self.is_float:
            return self.runs
        errors = np.where(self.runs == self.truth, 0, self.runs - self.truth)
        return np.where(np.abs(self.truth) < 1e38, self.truth + MULTIPLE * errors, self.runs).astype(np.float32)

    def check(self, got):
        assert (got.dtype, got.shape) == (self.plain.dtype, self.plain.shape)
        excess = np.nan_to_num(self.distance(got) / np.maximum(self.allowed, _FLOAT32.tiny), nan=np.inf)
        worst = np.unravel_index(excess.argmax(), excess.shape)
        assert excess[worst] <= 1, (
            f"{np.sum(excess > 1)} of {got.size} elements are off, by up to {excess[worst]:.3g} times what is allowed: "
            f"{got[worst]:.9g} for {self.truth[worst]:.9g}, where onnxruntime has {self.plain[worst]:.9g}; "
            f"the largest error is {self.distance(got).max():.2g}, the largest value {np.abs(self.truth).max():.2g}"
        )


def measure(node, opset, constants, operands, numbers):
    """For each size in `operands`, which maps names to what was measured for them, the node's measured results."""
    try:
        session = session_for(node, opset, constants | {name: each.plain for name, each in operands[0].items()})
        wide = {
            name: array if node.op_type == "Resize" else float64.widened(array) for name, array in constants.items()
        }

        fixed = {name: _constant_runs(node, array, numbers) for name, array in constants.items()}

        def run(stacks):
            feeds = [{name: stack[place, ...] for name, stack in (fixed | stacks).items()} for place in range(RUNS)]
            results = [session.run(None, feed) for feed in feeds]
            return [np.stack(stack) for stack in zip(*results, strict=True)]

        runs = [run(_operand_runs(node, size, numbers)) for size in operands]
        if not all(0 < stack[0].size <= MOST_VALUES for size in runs for stack in size):
            raise Unfit
        truths = float64.evaluate(
            node, opset, [wide | {n: each.truth for n, each in size.items()} for size in operands]
        )
        magnified = [run({name: each.magnified() for name, each in size.items()}) for size in operands]
    except Exception as error:  # onnxruntime's errors have no common base
        raise Unfit from error
    return [
        [_result(node, *result, numbers) for result in zip(*size, strict=True)]
        for size in zip(truths, runs, magnified, strict=True)
    ]


def _constant_runs(node, array, numbers):
    runs = np.stack([array] * RUNS)
    if node.op_type in EXACT | ROUNDED_ONCE | {"Resize"} or array.dtype.kind != "f":
        return runs
    return _moved(runs, runs != np.round(runs), numbers)


def _operand_runs(node, operands, numbers):
    if node.op_type in EXACT | ROUNDED_ONCE:
        return {name: each.runs for name, each in operands.items()}
    return {name: _moved(each.runs, each.runs != 0, numbers) for name, each in operands.items()}


def _result(node, truth, runs, magnified, numbers):
    if truth.shape != runs.shape[1:]:
        raise Unfit
    if node.op_type in ("Elu", "Mish"):
        runs = _moved(runs, truth < 0, numbers, ulp=_FLOAT32.eps / 2)
    if node.op_type not in EXACT:
        is_inexact = runs != truth if node.op_type in ROUNDED_ONCE else (runs != 0) | (truth != 0)
        runs = _moved(runs, is_inexact, numbers)
    result = Measured(truth, runs)
    largest = np.abs(truth[np.isfinite(truth)].astype(float)).max(initial=0)
    is_known = result.distance(runs) <= MOST_ERROR * largest * result.is_float
    if not (is_known.all() and (result.distance(magnified) <= 2 * result.allowed).all()):
        raise Unfit
    return result


@np.errstate(invalid="ignore", over="ignore")
def _moved(runs, where, numbers, ulp=None):
    """The runs but the first, with each finite float at `where` one ulp lower, one higher, or as it is."""
    if runs.dtype.kind != "f":
        return runs
    steps = numbers.integers(-1, 2, runs.shape, np.int8)
    steps[0] = 0
    moved = (runs + steps * (ulp or _ulp(runs))).astype(np.float32)
    return np.where(where & np.isfinite(moved), moved, runs)


def _ulp(array):
    """It is never below the least normal number, since kernels may flush smaller ones to zero."""
    finite = np.minimum(np.abs(array), _FLOAT32.max / 2).astype(np.float32)
    return np.maximum(np.spacing(finite), _FLOAT32.tiny)
