"""Classification losses."""

from encircle.errors import invalid_unless
from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.lowering.families.indexing import gather_elements
from encircle.lowering.registry import lowering


@lowering("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    b: Builder,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Value:
    invalid_unless(reduction in ("none", "sum", "mean"), "'{}' is no reduction", reduction)
    counts = None if ignore_index is None else b.binary("NOT_EQUAL", labels, ignore_index)
    labels = b.select(counts, labels, 0) if counts else labels
    shares = b.gather(weights, labels, 0) if weights else b.full(labels.shape, 1, x.dtype)
    losses = b.mul(b.emit("NEG", b.squeeze(gather_elements(b, x, b.unsqueeze(labels, 1), axis=1), 1)), shares)
    if counts:
        losses, shares = b.select(counts, losses, 0), b.select(counts, shares, 0)
    if reduction == "none":
        return losses
    total, weight = (b.reduce("SUM", terms, range(labels.rank), keep_dims=False) for terms in (losses, shares))
    return total if reduction == "sum" else b.div(total, weight)


@lowering("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    b: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> tuple[Value, Value]:
    logs = b.move_axis(b.emit("LOG_SOFTMAX", b.move_axis(scores, 1, -1)), -1, 1)
    return negative_log_likelihood(b, logs, labels, weights, reduction=reduction, ignore_index=ignore_index), logs
