"""Turns a verdict into the form of schemas/report.schema.json."""

import math

from encircle.fidelity.bar import list_sqnr
from encircle.frontend.onnx.walk import node_name
from encircle.report import summary
from encircle.report.facts import Facts
from encircle.verification.difference import Difference
from encircle.verification.fault_location import Layer
from encircle.verification.verdict import Verdict


def of_verdict(verdict: Verdict) -> Facts:
    """Return the report's entry `verification`."""

    def measured(tensor: str, difference: Difference) -> Facts:
        description = difference.description
        if verdict.quantized and tensor not in verdict.decisions and math.isfinite(difference.sqnr):
            description = f"SQNR {summary.sqnr_text(difference.sqnr)}, {description}"
        sqnr = _finite(difference.sqnr) if difference.is_numeric else 0.0
        return {"error": _finite(difference.error), "snr_db": sqnr, "description": description}

    def output(name: str, difference: Difference) -> Facts:
        entry, parts = {"name": name, **measured(name, difference)}, verdict.parts.get(name, {})
        if name in verdict.pooled and parts:
            least = min(parts.values())
            entry["snr_db"] = 0.0 if least == -math.inf else _finite(least)
            entry["description"] = f"SQNR over all samples: {list_sqnr(parts)}"
        elif len(parts) > 1:
            entry["description"] += f"; over all samples: {list_sqnr(parts)}"
        if parts:
            entry["parts"] = {label: _finite(max(sqnr, -100)) for label, sqnr in parts.items()}
        return entry

    def located(layer: Layer) -> Facts:
        node = layer.node
        location = {"node": str(layer), "name": node_name(node), "op_type": node.op_type, "tensor": layer.tensor}
        before = _finite(max(layer.sqnr_before, -100))
        return {**location, **measured(layer.tensor, layer.difference), "snr_db_before": before}

    return {
        "passed": verdict.failure is None,
        "verifiable": verdict.unverifiable is None,
        "failure": verdict.failure,
        "inconclusive": None if verdict.failure else verdict.inconclusive,
        "runtime": verdict.runtime,
        "inputs": verdict.inputs,
        "samples": verdict.samples,
        "input_shapes": {name: list(shape) for name, shape in verdict.shapes.items()},
        "quantized": verdict.quantized,
        "limit": verdict.limit,
        "outputs": [output(name, difference) for name, difference in verdict.outputs.items()],
        "unjudged": list(verdict.unjudged),
        "first_difference": verdict.culprit and located(verdict.culprit),
        "unstable_at": verdict.unstable_at and located(verdict.unstable_at),
        "losses": list(map(located, verdict.losses)),
        "layers": list(map(located, verdict.layers)),
    }


def _finite(number: float) -> float | None:
    """Return None for an infinity, which JSON lacks."""
    return float(number) if math.isfinite(number) else None
