"""Turns the description that `inspect` returns into lines for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from encircle.errors import first_few

CHARACTERS_SHOWN = 100


def description_lines(description: Mapping[str, Any]) -> Iterator[str]:
    yield f"format: {description['format']}"
    if description["format"] == "onnx":
        yield f"producer: {description['producer'] or 'not stated'}"
        yield f"IR version: {description['ir_version']}"
        yield "opsets: " + ", ".join(f"{domain} {version}" for domain, version in description["opsets"].items())
    else:
        yield f"subgraphs: {description['subgraphs']}"
        if version := description["min_runtime_version"]:
            yield f"min_runtime_version: {version}"
    yield f"file: {description['file_bytes']:,} bytes"
    yield f"weights: {description['weight_bytes']:,} bytes"
    yield from _external_lines(description.get("external", []))
    signatures = description.get("signatures", [])
    parts = signatures if len(signatures) > 1 else [description]
    for part in parts:
        for side in ("inputs", "outputs"):
            yield f"{side}:" if part is description else f"{side} of signature {part['name']}:"
            yield from (f"  {_tensor(tensor)}" for tensor in part[side])
        yield from _app_lines(part)
    yield from _metadata_lines(description)
    if "bundle" in description:
        yield from _bundle_lines(description["bundle"])
    yield from _count_lines("operators", description["operators"])
    if "unsupported" in description:
        yield from _count_lines("cannot be converted", description["unsupported"])


def _external_lines(tensors: list[dict[str, Any]]) -> Iterator[str]:
    files: dict[str, list[dict[str, Any]]] = {}
    for tensor in tensors:
        files.setdefault(tensor["external"], []).append(tensor)
    for file, held in files.items():
        names = first_few([tensor["name"] for tensor in held])
        yield f"  {sum(tensor['bytes'] for tensor in held):,} bytes in {file}: {names}"


def _app_lines(description: Mapping[str, Any]) -> Iterator[str]:
    if image := description.get("picture"):
        mean, std = (",".join(f"{number:g}" for number in image[key]) for key in ("mean", "std"))
        order = " in BGR order" if image["bgr"] else ""
        yield f"image: {image['name']}, which the file normalizes by mean {mean} and std {std}{order}"
    if found := description.get("detections"):
        limits = f"scores above {found['min_score']:g}, overlaps up to {found['max_overlap']:g}"
        yield f"detections: at most {found['max_detections']} from {found['output']}, with {limits}"
    for output, axes in description.get("counts", {}).items():
        yield from (f"padded: axis {axis} of {output}, counted by {count}" for axis, count in axes.items())


def _metadata_lines(description: Mapping[str, Any]) -> Iterator[str]:
    if labels := description.get("labels"):
        yield f"labels: {len(labels)}: {first_few(labels)}"
    if description["metadata"]:
        yield "metadata:"
    for key, value in description["metadata"].items():
        yield f"  {key}: {_shortened(value)}"


def _bundle_lines(bundle: Mapping[str, Any]) -> Iterator[str]:
    yield f"bundle: version {bundle['version']}"
    yield from (f"  {section['type']}: {section['bytes']:,} bytes" for section in bundle["sections"])
    for key in ("context", "start_token", "stop_tokens", "chat_template"):
        yield f"  {key.replace('_', ' ')}: {_shortened(str(bundle[key] or 'none'))}"


def _shortened(text: str) -> str:
    return f"{text[:CHARACTERS_SHOWN]} ..." if len(text) > CHARACTERS_SHOWN else text


def _tensor(tensor: Mapping[str, Any]) -> str:
    text = f"{tensor['name']}: {tensor['type'] or 'unknown type'}"
    if tensor["shape"] is not None:
        text += f" [{', '.join('?' if size is None else str(size) for size in tensor['shape'])}]"
    if quantization := tensor.get("quantization"):
        scales, zero_points = quantization["scale"], quantization["zero_point"]
        if len(scales) > 1:
            return f"{text}, {len(scales)} scales along axis {quantization['axis']}"
        return f"{text}, scale {scales[0]:.6g}, zero point {next(iter(zero_points), 0)}"
    return text


def _count_lines(title: str, counts: Mapping[str, int]) -> Iterator[str]:
    yield f"{title}: {sum(counts.values()) or 'none'}"
    yield from (f"  {count:6} {name}" for name, count in counts.items())
