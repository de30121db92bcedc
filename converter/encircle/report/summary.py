"""Words a report for the terminal. The HTML page shares some of this wording."""

from collections.abc import Iterator, Sequence

from encircle.errors import one_line
from encircle.report.facts import Facts

_MOST_TENSORS = 6
_SAVING_OPTIONS = {"channels_last": "--channels-last", "integer_io": "--integer-io", "both": "both"}
_OUTCOMES = {
    "passed": "verified",
    "partial": "verified in part",
    "inconclusive": "verification inconclusive",
    "failed": "verification failed",
}
"""The worst comes last."""


def summary(report: Facts) -> str:
    was_written = report["command"] == "convert" and "error" not in report
    lines = [*_conversion(report)] if was_written else []
    for part in parts(report):
        if part["verification"]:
            first, *rest = _verification(part["verification"])
            lines += [f"signature {part['name']}: {first}" if part["name"] else first, *rest]
    lines += [labelled_note(note, note in report["warnings"]) for note in report["notes"]]
    return "\n".join(map(one_line, lines))


def labelled_note(note: str, is_warning: bool) -> str:
    """Return a note behind its label. Some warnings have it in their text, which reports of version 1 keep."""
    return f"warning: {note.removeprefix('warning: ')}" if is_warning else f"note: {note}"


def parts(report: Facts) -> list[Facts]:
    """Return the report's signatures, or else the one model in their form, without a name."""
    whole = {"name": "", "source": report["source"], **report["result"], "verification": report["verification"]}
    return list(report.get("signatures") or [whole])


def _conversion(report: Facts) -> Iterator[str]:
    result, seconds = report["result"], sum(report["stages"].values())
    yield f"wrote {result['path']}: {size(result['file_bytes'])} for target {report['target']}, in {seconds:.2f} s"
    for part in parts(report):
        if part["name"]:
            yield f"signature {part['name']}"
        yield from _graph(part)
    if version := result.get("min_runtime_version"):
        yield f"  min_runtime_version: {version}"
    if arena := result.get("arena_bytes"):
        yield f"  arena: {arena:,} bytes on tflite-micro, with or without CMSIS-NN"
    if "multiply_adds" in result:
        yield from _memory(result)
    if vela := result.get("vela"):
        memory = "".join(f", {size(used)} of {area}" for area, used in vela["memory_bytes"].items())
        yield f"  Vela for {vela['accelerator']}: {counted(vela['cpu_operators'], 'CPU operator')}{memory}"


def _memory(result: Facts) -> Iterator[str]:
    yield f"  flash: {result['file_bytes']:,} bytes; {counted(result['multiply_adds'], 'multiply-add')}"
    if peak := peak_of(result):
        yield f"  peak: {peak['bytes']:,} bytes of tensors, at {peak['node']}"
    if savings := arena_savings(result):
        yield f"  {savings}"


def peak_of(result: Facts) -> Facts | None:
    """Return the step at which most memory is live."""
    return max(result["live_memory"], key=lambda step: step["bytes"], default=None)


def arena_savings(result: Facts) -> str:
    """Word what other inputs and outputs would save, or return "" if no option applies."""
    saved = {words: result["arena_savings"][key] for key, words in _SAVING_OPTIONS.items()}
    amounts = {words: counted(size, "byte") if size else "nothing" for words, size in saved.items() if size is not None}
    return "; ".join(f"{words} would save {amount}" for words, amount in amounts.items())


def _graph(part: Facts) -> Iterator[str]:
    for side in ("input", "output"):
        tensors = part[f"{side}s"]
        for tensor in tensors[:_MOST_TENSORS]:
            yield f"  {side:6} {tensor['name']}: {tensor['type']}{shape(tensor['shape'])} {scale(tensor)}".rstrip()
        if len(tensors) > _MOST_TENSORS:
            yield f"  and {counted(len(tensors) - _MOST_TENSORS, f'more {side}')}"
    nodes = counted(sum(part["source"]["operators"].values()), "ONNX node")
    operators = counted(sum(part["operators"].values()), "operator")
    yield f"  {nodes} -> {operators}, {counted(part['operators'].get('TRANSPOSE', 0), 'transpose')} among them"


def _verification(verification: Facts) -> Iterator[str]:
    yield verdict(verification)
    for output in verification["outputs"]:
        yield f"  {output['name']}: {output['description']}"
    if verification["losses"]:
        yield "  layers that lose most:"
    for loss in verification["losses"]:
        yield f"    {loss['node']}: {sqnr_text(loss['snr_db_before'])} -> {sqnr_text(loss['snr_db'])}"


def outcome(verification: Facts) -> str:
    if not verification["passed"]:
        return "failed"
    if verification["inconclusive"]:
        return "inconclusive"
    return "partial" if verification["unjudged"] else "passed"


def worst_verification(verifications: Sequence[Facts | None]) -> Facts | None:
    return max(filter(None, verifications), key=lambda each: list(_OUTCOMES).index(outcome(each)), default=None)


def verdict(verification: Facts) -> str:
    if not verification.get("verifiable", True):
        return "not verifiable: the source gives nothing to compare with"
    result = _OUTCOMES[outcome(verification)]
    worst = f" (the worst of {verification['samples']:,} samples)" if verification["samples"] > 1 else ""
    return f"{result} on {verification['runtime']} against onnxruntime, with {verification['inputs']}{worst}"


def size(byte_count: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if byte_count >= unit:
            return f"{byte_count / unit:.1f} {name}"
    return f"{byte_count} B"


def shape(sizes: Sequence[int | None]) -> str:
    return f"[{','.join('?' if each is None else str(each) for each in sizes)}]"


def scale(tensor: Facts) -> str:
    """Word a tensor's quantization parameters, or return "" if it has none."""
    if not (quantization := tensor.get("quantization")):
        return ""
    if len(quantization["scale"]) > 1:
        return f"{len(quantization['scale'])} scales along axis {quantization['axis']}"
    return f"scale {quantization['scale'][0]:.9g}, zero point {next(iter(quantization['zero_point']), 0)}"


def sqnr_text(sqnr: float | None) -> str:
    return "exact" if sqnr is None else f"{sqnr:.1f} dB"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
