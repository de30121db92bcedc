"""Turns the hints of a refusal into options that can be tried, and those into flags."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from encircle.driver.preparation import prepared
from encircle.errors import ConversionError, Cure
from encircle.flags import Syntax
from encircle.frontend.onnx.fixed_inputs import fewest_fixes
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.shape_inference import dims_of
from encircle.frontend.onnx.walk import real_inputs
from encircle.options import FLAGS, Options

Keywords = dict[str, Any]
_EXAMPLE_SIZES = (64, 224, 1)
"""A dynamic dimension other than the batch is tried at these sizes. Many models take only some."""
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
    declared = [dims_of(value.type) or [] for value in real_inputs(model.proto.graph)]
    batches = {dims[0] for dims in declared if len(dims) > 1} - {dims[-1] for dims in declared if len(dims) > 1}
    for size in _EXAMPLE_SIZES if names or shapes else ():
        sizes = {name: 1 if name in batches else size for name in names}
        fixed = {
            name: [
                dim if isinstance(dim, int) else 1 if dim in batches or (axis == 0 and len(dims) > 1) else size
                for axis, dim in enumerate(dims)
            ]
            for name, dims in shapes.items()
        }
        yield {keyword: value for keyword, value in (("sizes", sizes), ("input_shapes", fixed)) if value}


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
