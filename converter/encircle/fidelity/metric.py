"""Applies the user's own measure of the task, which takes the place of the SQNR."""

import math
import numbers
import reprlib
from typing import NamedTuple

from encircle.errors import OptionError
from encircle.fidelity.outputs import Outputs
from encircle.options import Metric


class TaskMetric(NamedTuple):
    """Holds the keywords `metric` and `min_metric`."""

    function: Metric
    minimum: float

    @classmethod
    def of(cls, metric: Metric | None, min_metric: float | None) -> "TaskMetric | None":
        return None if metric is None or min_metric is None else cls(metric, min_metric)

    def measure(self, results: Outputs, references: Outputs) -> float:
        """Return the figure over all samples. NaN counts as the worst."""
        got, want = (
            [dict(zip(side, sample, strict=True)) for sample in zip(*side.values(), strict=True)]
            for side in (results, references)
        )
        figure = self.function(got, want)
        if not (isinstance(figure, numbers.Real) or getattr(figure, "shape", None) == ()):
            raise OptionError(f"metric must return one number, not {reprlib.repr(figure)}")
        return -math.inf if math.isnan(figure) else float(figure)

    def complaint(self, figure: float) -> str | None:
        return f"the metric is {figure:.4g}, below min_metric {self.minimum:g}" if figure < self.minimum else None
