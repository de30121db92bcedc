"""Lowers the `ai.onnx.ml` operators that prepare features and look up labels."""

import math

import numpy as np

from encircle.errors import Caution, invalid_unless, unsupported_unless
from encircle.frontend.lowering.domains.ml_scores import Floats, Texts, rows_of
from encircle.frontend.lowering.engine.registry import lowering, refuse
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.families.normalization import lp_normalization
from encircle.frontend.lowering.helpers.arguments import wrap_indices
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.ir import FLOAT32, INT32, INT64, Array, Builder, Value, dims, is_float

_NO_TEXT = "no builtin operator works on text"

refuse("ai.onnx.ml::CategoryMapper", because=_NO_TEXT)
refuse("ai.onnx.ml::CastMap", "ai.onnx.ml::DictVectorizer", because="a model's inputs cannot be maps")
refuse("ai.onnx.ml::ZipMap", because="it only pairs the scores with their labels, and outputs cannot be maps")


def _per_feature(x: Value, numbers: Floats, what: str) -> Array:
    """Return one number for each feature.

    onnxruntime counts features on the second axis but applies them on the last.
    """
    if len(numbers) == 1:
        return np.array(numbers[0])
    fits = x.rank and not any(dims.differ(size, len(numbers)) for size in (*x.shape[1:2], x.shape[-1]))
    invalid_unless(fits, "{} has {} numbers, which do not fit the features of {}", what, len(numbers), x)
    return np.array(numbers)


@lowering("ai.onnx.ml::Scaler")
def scaler(b: Builder, x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    centred = b.sub(b.cast(x, FLOAT32), _per_feature(x, offset, "offset"))
    return b.mul(centred, _per_feature(x, scale, "scale"))


@lowering("ai.onnx.ml::Normalizer")
def normalizer(b: Builder, x: Value, *, norm: str = "MAX") -> Value:
    invalid_unless(norm in ("MAX", "L1", "L2"), "'{}' is no norm", norm)
    x = b.cast(x, FLOAT32)
    if norm != "MAX":
        return lp_normalization(b, x, p=int(norm[1]))
    largest = b.reduce("REDUCE_MAX", x, [-1])
    return b.div(x, b.select(b.equal(largest, 0), 1, largest))


@lowering("ai.onnx.ml::Binarizer")
def binarizer(b: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    return b.cast(b.less(threshold, b.cast(x, FLOAT32)), x.dtype)


@lowering("ai.onnx.ml::Imputer")
def imputer(
    b: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    imputed = imputed_value_floats if is_float(x.dtype) else imputed_value_int64s
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    invalid_unless(imputed, "it has no imputed values for {}", x)
    is_missing = b.binary("NOT_EQUAL", x, x) if math.isnan(replaced) else b.equal(x, replaced)
    return b.select(is_missing, _per_feature(x, imputed, "the list of imputed values"), x)


@lowering("ai.onnx.ml::OneHotEncoder", limits="the categories are integers; an unknown one gives zeros, not an error")
def one_hot_encoder(b: Builder, x: Value, *, cats_int64s: Ints = (), cats_strings: Texts = (), zeros: int = 1) -> Value:
    unsupported_unless(not cats_strings, _NO_TEXT)
    unsupported_unless(len(set(cats_int64s)) == len(cats_int64s), "a category is repeated in cats_int64s")
    if not zeros:
        b.note(Caution("OneHotEncoder gives zeros for an unknown category, where the source fails"))
    return b.cast(b.equal(b.unsqueeze(b.cast(x, INT64), -1), np.array(cats_int64s)), FLOAT32)


@lowering("ai.onnx.ml::ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    invalid_unless(x.rank, "a scalar has no features")
    flat_indices = wrap_indices(b, b.reshape(indices, [indices.size]), x.shape[-1])
    return b.with_rank(b.gather(x, flat_indices, -1), max(x.rank, 2))


@lowering("ai.onnx.ml::FeatureVectorizer")
def feature_vectorizer(b: Builder, *inputs: Value, inputdimensions: Ints) -> Value:
    """Concatenate the inputs, each cut or padded to its number of features."""
    fits = len(inputs) == len(inputdimensions) > 0 and min(inputdimensions) >= 0
    invalid_unless(fits, "inputdimensions do not fit its {} inputs", len(inputs))
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = rows_of(b, b.reshape(x, (x.shape[0], dims.product(x.shape[1:]))) if x.rank > 2 else x)
        kept = dims.minimum(rows.shape[1], width)
        parts.append(b.pad(b.slice(rows, 1, 0, kept), [(0, 0), (0, width - kept)]))
    return b.concat(parts, 1)


@lowering("ai.onnx.ml::LabelEncoder", limits="keys and values are numbers; no key repeats; NaN is a key from version 4")
def label_encoder(
    b: Builder,
    x: Value,
    *,
    node: Node,
    classes_strings: Texts = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Value | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Texts = (),
    keys_tensor: Value | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Texts = (),
    values_tensor: Value | None = None,
) -> Value:
    keys = keys_tensor.array if keys_tensor else np.array(keys_floats or keys_int64s)
    values = values_tensor or b.constant(values_floats or values_int64s, FLOAT32 if values_floats else INT64)
    has_text = classes_strings or keys_strings or values_strings or "O" in (keys.dtype.kind, values.dtype.kind)
    unsupported_unless(not has_text, _NO_TEXT)
    invalid_unless(keys.size and values.shape == keys.shape == (keys.size,), "its keys and values do not pair up")
    unsupported_unless(np.unique(keys).size == keys.size, "onnxruntime and ONNX disagree on a key that is repeated")
    default = default_tensor or b.constant(default_float if is_float(values.dtype) else default_int64, values.dtype)
    column = b.unsqueeze(x, -1)
    matches = b.equal(column, keys)
    if np.isnan(keys).any():
        versions = [opset.version for opset in node.scope.model.proto.opset_import if opset.domain == "ai.onnx.ml"]
        is_settled = max(versions, default=1) >= 4
        unsupported_unless(is_settled, "onnxruntime and ONNX disagree on NaN as a key before version 4 of ai.onnx.ml")
        both_nan = b.binary("LOGICAL_AND", b.binary("NOT_EQUAL", column, column), np.isnan(keys))
        matches = b.binary("LOGICAL_OR", matches, both_nan)
    # The default is the first entry of the table.
    numbered = b.mul(b.cast(matches, FLOAT32), np.arange(1, keys.size + 1))
    indices = b.cast(b.reduce("REDUCE_MAX", numbered, [-1], keep_dims=False), INT32)
    return b.gather(b.table(b.concat([b.reshape(default, [1]), values], 0)), indices, 0)
