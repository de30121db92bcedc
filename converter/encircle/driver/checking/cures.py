"""Turns the hints of a refusal into options that can be tried, and those into flags."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from encircle.driver.preparation import prepared
from encircle.errors import ConversionError, Cure
from encircle.flags import Syntax
from encircle.frontend.onnx.fixed_inputs import fewest_fixes
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import Dims, dims_of
from encircle.frontend.onnx.walk import real_inputs
from encircle.options import FLAGS, Options

Keywords = dict[str, Any]
_EXAMPLES = ((64, 64), (224, 224), (1, 256), (1, 1))
"""Dynamic dimensions but the batch are tried at these sizes, for inner axes and the last, as models take only some."""
SIZES = ("sizes", "input_shapes")
WITH_EXAMPLES = (*SIZES, "max_length")
"""The numbers for these keywords are only examples, since the model does not tell them."""


def is_followed(hint: str, options: Options) -> bool:
    """Return whether the user has given every flag that this hint names."""
    return isinstance(hint, Cure) and all(getattr(options, keyword) for keyword in hint.keywords)


def can_be_tried(hint: str) -> bool:
    return isinstance(hint, Cure) and None not in hint.keywords.values()


def cures_for(error: ConversionError, source: object, options: Options) -> Iterator[Keywords]:
    """Yield the keywords that may cure a refusal. Fixed sizes come first, since they lose no digit."""
    if error.size_flags and isinstance(source, Model):
        with suppress(ConversionError):
            yield from _example_sizes(prepared(source, options))
    for hint in error.hints:
        if isinstance(hint, Cure) and can_be_tried(hint) and not is_followed(hint, options):
            yield hint.keywords


def _example_sizes(model: Model) -> Iterator[Keywords]:
    names, shapes = fewest_fixes(model.proto.graph)
    declared = [dims for value in real_inputs(model.proto.graph) if len(dims := dims_of(value.type) or []) > 1]
    lengths = {dims[-1] for dims in declared}
    batches = {dims[0] for dims in declared} - lengths
    for inner, last in _EXAMPLES if names or shapes else ():
        sizes = {name: 1 if name in batches else last if name in lengths else inner for name in names}
        fixed = {name: _example_shape(dims, batches, inner, last) for name, dims in shapes.items()}
        yield {keyword: value for keyword, value in (("sizes", sizes), ("input_shapes", fixed)) if value}


def _example_shape(dims: Dims, batches: Container[object], inner: int, last: int) -> list[int]:
    def size(axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        if (dim is not None and dim in batches) or (axis == 0 and len(dims) > 1):
            return 1
        return last if axis == len(dims) - 1 else inner

    return [size(axis, dim) for axis, dim in enumerate(dims)]


def merged(first: Keywords, second: Keywords) -> Keywords:
    """Return both sets of keywords. Sizes and shapes add up, as their flags do."""
    added = {
        keyword: {**first[keyword], **second[keyword]} for keyword in second if isinstance(first.get(keyword), Mapping)
    }
    return first | second | added


def cured(options: Options, keywords: Keywords) -> Options:
    return replace(options, **merged({keyword: getattr(options, keyword) for keyword in keywords}, keywords))


def as_flags(keywords: Keywords) -> list[str]:
    """Return the words of a command line that stand for these keywords."""
    words = []
    for keyword, value in keywords.items():
        flag = FLAGS[keyword]
        if flag.syntax is Syntax.PAIRS:
            words += [word for name, each in value.items() for word in (flag.name, f"{name}={_spelled(each)}")]
        else:
            words += [flag.name, _spelled(value)] if flag.metavar else [flag.name]
    return words


def _spelled(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
