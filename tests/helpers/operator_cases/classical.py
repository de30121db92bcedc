"""Cases of `ai.onnx.ml`. Features lie around a mean that may be large, and often equal a threshold."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from helpers.checks import Fed
from helpers.operator_cases.drawing import MEANS, Case, cases

FLOATS, NUMBERS = (np.float32, np.float32, np.float64), (np.float32, np.float32, np.float64, np.int64, np.int32)
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
LABELS = [7, -3, 2**40, 0]
CLASSIFIER = {"outputs": 2, "types": [TensorProto.INT64]}
WIDTH = 3


def listed(array):
    return np.ravel(array).astype(float).tolist()


def features(draw, mean, dtypes=NUMBERS, missing=False):
    """Return rows of features, or now and then one vector. With `missing`, there are rows, and some floats are NaN."""
    shape = (WIDTH,) if not missing and draw.rarely(True) else (24, WIDTH)
    x = (draw.quarters(*shape) + mean).astype(draw.one_of(*dtypes))
    if missing and x.dtype.kind == "f":
        x[draw.rng.random(x.shape) < 0.2] = np.nan
    return Fed(x, draw.one_of((), (0,)) if x.ndim > 1 else ())


def like(x):
    return {"types": [helper.np_dtype_to_tensor_dtype(x.dtype)]}


def transform_of(draw, is_one_score, allowed):
    """Return a post_transform, and the words with which it is refused."""
    transform = draw.one_of(None, "LOGISTIC", *TRANSFORMS)
    return transform, transform if is_one_score and transform not in (None, "NONE", allowed) else None


def hyperplanes(draw, count, mean, transform):
    """Return weights and intercepts whose scores are small around `mean`. Those for PROBIT are probabilities."""
    weights, offsets = draw.quarters(count, WIDTH), draw.quarters(count)
    if transform == "PROBIT":
        weights, offsets = weights / 32, 0.5 + offsets / 32
    return listed(weights), listed(offsets - weights.sum(1, dtype=float) * mean)


@cases("ai.onnx.ml::LinearRegressor", count=14)
def linear_regressor(draw, _):
    targets, mean = draw.one_of(None, 1, 3, 3), draw.one_of(*MEANS)
    transform, refused = transform_of(draw, targets != 3, "PROBIT")
    coefficients, intercepts = hyperplanes(draw, targets or 1, mean, transform)
    settings = {"coefficients": coefficients, "intercepts": intercepts if mean else draw.maybe(intercepts)}
    x = features(draw, mean, [np.float32])
    return Case(x, targets=targets, post_transform=transform, refused=refused, tolerance=1e-4, **settings)


@cases("ai.onnx.ml::LinearClassifier", count=24)
def linear_classifier(draw, _):
    count, mean = draw.one_of(1, 1, 2, 4), draw.one_of(*MEANS)
    transform, refused = transform_of(draw, count == 1, "LOGISTIC")
    coefficients, intercepts = hyperplanes(draw, count, mean, transform)
    settings = {"coefficients": coefficients, "intercepts": intercepts, "classlabels_ints": LABELS[: max(count, 2)]}
    settings |= {"multi_class": draw.flag(), "post_transform": transform}
    return Case(features(draw, mean), refused=refused, tolerance=1e-4, **settings, **CLASSIFIER)


def support_vectors(draw, count):
    """Only the RBF kernel is meant for features far from zero."""
    kernel = draw.one_of(None, "LINEAR", "POLY", "RBF", "RBF", "SIGMOID")
    mean = draw.one_of(*MEANS) if kernel == "RBF" else 0
    parameters = [0.25, draw.one_of(0.0, 0.5), draw.one_of(0.0, 1.0, 2.0, 3.0, 5.0)]
    vectors = listed(draw.quarters(count, WIDTH) + mean)
    return mean, {"kernel_type": kernel, "kernel_params": parameters, "support_vectors": vectors}


@cases("ai.onnx.ml::SVMRegressor", count=16)
def svm_regressor(draw, _):
    count = draw.one_of(None, 0, 4, 4, 4, 4)
    mean, settings = support_vectors(draw, count or 1)
    settings |= {"coefficients": listed(draw.floats(count or WIDTH)), "rho": listed(draw.floats(1))}
    settings |= {"n_supports": count, "one_class": draw.one_of(None, 0, 1), "post_transform": draw.maybe("NONE")}
    return Case(features(draw, mean, [np.float32]), **settings)


@cases("ai.onnx.ml::SVMClassifier", count=24)
def svm_classifier(draw, _):
    count, has_odds = draw.one_of(2, 2, 3, 4), draw.one_of(False, False, True)
    per_class, pairs = draw.integers(1, 3, count), count * (count - 1) // 2
    mean, settings = support_vectors(draw, per_class.sum())
    transform, refused = transform_of(draw, count == 2 and not has_odds, "LOGISTIC")
    settings |= {"coefficients": listed(draw.floats(count - 1, per_class.sum())), "rho": listed(draw.floats(pairs))}
    settings |= {"vectors_per_class": per_class.tolist(), "classlabels_ints": LABELS[:count]}
    if has_odds:
        settings |= {"prob_a": listed(draw.floats(pairs) / 8), "prob_b": listed(draw.floats(pairs))}
    x = features(draw, mean)
    return Case(x, post_transform=transform, refused=refused, tolerance=1e-4, **settings, **CLASSIFIER)


def forest(draw, mean, as_tensors):
    """Return the attributes of three uneven trees, and each leaf as its tree and its number there."""
    modes = draw.one_of(MODES, [draw.one_of(*MODES)])
    rows, leaves = [], []
    for tree in range(3):
        pending, size = [0], 1
        while pending:
            node = pending.pop(0)
            if size < 9 and draw.rng.random() < 0.8:
                children = draw.rng.permutation([size, size + 1]).tolist()
                rows.append((tree, node, draw.one_of(*modes), draw.one_of(0, 1, 2), *children))
                pending, size = [*pending, size, size + 1], size + 2
            else:
                rows.append((tree, node, "LEAF", 0, 0, 0))
                leaves.append((tree, node))
    names = "treeids", "nodeids", "modes", "featureids", "truenodeids", "falsenodeids"
    nodes = {f"nodes_{name}": column for name, column in zip(names, zip(*rows, strict=True), strict=True)}
    nodes["nodes_missing_value_tracks_true"] = draw.maybe(draw.integers(0, 1, len(rows)).tolist())
    nodes |= numbers("nodes_values", draw.quarters(len(rows)) + mean, as_tensors)
    return nodes | numbers("nodes_hitrates", draw.maybe(np.ones(len(rows))), as_tensors), leaves


def numbers(name, array, as_tensor):
    if array is None:
        return {}
    return {f"{name}_as_tensor": numpy_helper.from_array(np.float64(array))} if as_tensor else {name: listed(array)}


def votes(draw, kind, leaves, targets, is_positive, as_tensors):
    """A leaf votes for every target, or for some of them. It may vote twice, or give nothing."""
    share = draw.one_of(targets, draw.one_of(1, targets - 1 or 1))
    rows = [(*leaf, int(target)) for leaf in leaves for target in sorted(draw.rng.permutation(targets)[:share])]
    rows = sorted(rows + rows[::3] * bool(draw.rarely(True)))
    columns = zip(("treeids", "nodeids", "ids"), zip(*rows, strict=True), strict=True)
    weights = draw.integers(0, draw.one_of(1, 4), len(rows)) / 16 if is_positive else draw.quarters(len(rows))
    return {f"{kind}_{name}": column for name, column in columns} | numbers(f"{kind}_weights", weights, as_tensors)


@cases("ai.onnx.ml::TreeEnsembleRegressor", count=24)
def tree_regressor(draw, _):
    targets, mean = draw.one_of(1, 3, 3), draw.one_of(*MEANS)
    x = features(draw, mean, FLOATS, missing=True)
    as_tensors = x.array.dtype == np.float64
    transform, refused = transform_of(draw, targets == 1, "PROBIT")
    settings, leaves = forest(draw, mean, as_tensors)
    settings |= votes(draw, "target", leaves, targets, transform == "PROBIT", as_tensors)
    settings |= numbers("base_values", draw.maybe(draw.integers(0, 3, targets) / 16), as_tensors)
    if targets == 1 and len(settings["target_ids"]) > len(leaves):
        refused = "two weights"
    settings |= {"n_targets": targets, "aggregate_function": draw.maybe(*AGGREGATES), "post_transform": transform}
    return Case(x, version=3, refused=refused, tolerance=1e-4, **settings)


@cases("ai.onnx.ml::TreeEnsembleClassifier", count=24)
def tree_classifier(draw, _):
    scores, mean = draw.one_of(1, 3, 4), draw.one_of(*MEANS)
    x = features(draw, mean, missing=True)
    as_tensors = x.array.dtype == np.float64
    transform, refused = transform_of(draw, scores == 1, "LOGISTIC")
    settings, leaves = forest(draw, mean, as_tensors)
    settings |= votes(draw, "class", leaves, scores, transform == "PROBIT" or draw.one_of(False, True), as_tensors)
    settings |= numbers("base_values", draw.maybe(draw.integers(0, 3, scores) / 16), as_tensors)
    settings |= {"classlabels_int64s": LABELS[: max(scores, 2)], "post_transform": transform}
    return Case(x, version=3, refused=refused, tolerance=1e-4, **settings, **CLASSIFIER)


@cases("ai.onnx.ml::TreeEnsemble", count=20)
def tree_ensemble(draw, _):
    """Each of two trees has a root, two more branches and four leaves."""
    targets, mean = draw.one_of(1, 3, 3), draw.one_of(*MEANS)
    x = (draw.quarters(24, WIDTH) + mean).astype(draw.one_of(*FLOATS))
    x[draw.rng.random(x.shape) < 0.2] = np.nan
    transform, refused = transform_of(draw, targets == 1, "PROBIT")
    refused = transform if transform in ("SOFTMAX", "LOGISTIC") else refused
    modes = draw.integers(0, 6, 6, dtype=np.uint8) if draw.flag() else np.uint8([draw.one_of(0, 1, 6)] * 6)
    sets = [[*np.unique(draw.integers(1, 2, 2) + mean), np.nan] for mode in modes if mode == 6]
    x = np.round(x) if sets else x  # categories are whole numbers
    weights = draw.integers(1, 6, 8) / 16 if transform == "PROBIT" else draw.quarters(8)
    tensors = {"nodes_splits": draw.quarters(6) + mean, "leaf_weights": weights}
    tensors |= {"membership_values": np.concatenate(sets) if sets else None}
    tensors["nodes_hitrates"] = draw.maybe(np.ones(6)) if x.dtype == np.float32 else None
    settings = {name: numpy_helper.from_array(a.astype(x.dtype)) for name, a in tensors.items() if a is not None}
    settings |= {
        "nodes_modes": numpy_helper.from_array(modes),
        "tree_roots": [0, 3],
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7],
        "nodes_trueleafs": [0, 1, 1] * 2,
        "nodes_falseleafs": [0, 1, 1] * 2,
        "nodes_featureids": draw.integers(0, WIDTH - 1, 6).tolist(),
        "nodes_missing_value_tracks_true": draw.maybe(draw.integers(0, 1, 6).tolist()),
        "leaf_targetids": draw.integers(0, targets - 1, 8).tolist(),
        "aggregate_function": draw.maybe(0, 1, 2, 3),
        "post_transform": transform and TRANSFORMS.index(transform),
    }
    return Case(x, version=5, n_targets=targets, refused=refused, tolerance=1e-4, **settings, **like(x))


@cases("ai.onnx.ml::Scaler", count=6)
def scaler(draw, _):
    mean, count = draw.one_of(*MEANS), draw.one_of(1, WIDTH)
    return Case(features(draw, mean), offset=listed(draw.floats(count) + mean), scale=listed(draw.floats(count)))


@cases("ai.onnx.ml::Normalizer", count=9)
def normalizer(draw, _):
    x = features(draw, draw.one_of(0, -1013, *MEANS))
    x.array[0] = 0
    return Case(x, norm=draw.one_of("MAX", "L1", "L2"))


@cases("ai.onnx.ml::Binarizer", count=4)
def binarizer(draw, _):
    threshold = draw.maybe(0.25, 1013.0)
    return Case(features(draw, threshold or 0, [np.float32]), threshold=threshold)


@cases("ai.onnx.ml::Imputer", count=10)
def imputer(draw, _):
    mean, count = draw.one_of(*MEANS), draw.one_of(1, WIDTH)
    x = features(draw, mean, [np.float32, np.int64], missing=True)
    if x.array.dtype == np.int64:
        settings = {"imputed_value_int64s": LABELS[:count], "replaced_value_int64": draw.one_of(0, mean + 1)}
    else:
        settings = {
            "imputed_value_floats": listed(draw.floats(count)),
            "replaced_value_float": draw.one_of(np.nan, mean + 0.25),
        }
    return Case(x, **settings, **like(x.array))


@cases("ai.onnx.ml::OneHotEncoder", count=6)
def one_hot_encoder(draw, _):
    mean, zeros = draw.one_of(*MEANS), draw.one_of(None, 0, 1)
    categories = draw.rng.permutation(5 if zeros == 0 else 3) - 2 + mean
    return Case(features(draw, mean, (*FLOATS, np.int64)), cats_int64s=categories.tolist(), zeros=zeros)


@cases("ai.onnx.ml::ArrayFeatureExtractor", count=6)
def array_feature_extractor(draw, _):
    x, indices = features(draw, draw.one_of(*MEANS)), draw.integers(0, WIDTH - 1, *draw.one_of((), (4,), (2, 2)))
    return Case(x, draw.one_of(indices, Fed(indices)), **like(x.array))


@cases("ai.onnx.ml::FeatureVectorizer", count=6)
def feature_vectorizer(draw, _):
    dtype, shapes = draw.one_of(*NUMBERS), draw.one_of([(2, 3), (2, 2, 2)], [(3,), (1, 2)], [(2, 3)])
    inputs = [Fed((draw.quarters(*shape) + 1013).astype(dtype)) for shape in shapes]
    return Case(*inputs, inputdimensions=draw.integers(1, 5, len(shapes)).tolist())


@cases("ai.onnx.ml::LabelEncoder", count=24)
def label_encoder(draw, _):
    version, mean = draw.one_of(2, 4, 4), draw.one_of(*MEANS)
    x = features(draw, mean, [np.float32, np.int64], missing=True)
    keys = (draw.rng.permutation(3) - 1 + mean).astype(x.array.dtype)
    values = draw.one_of(draw.floats(3), np.int64(LABELS[:3]))
    refused = None
    if keys.dtype.kind == "f" and draw.flag():
        keys[0], refused = np.nan, "NaN as a key" if version < 4 else None
    if draw.rarely(True):
        keys[1], refused = keys[2], "repeated"
    settings = {}
    for name, array in (("keys", keys), ("values", values), ("default", values[:1] + 1)):
        kind = "float" if array.dtype.kind == "f" else "int64"
        if version == 4 and draw.flag():
            settings[f"{name}_tensor"] = numpy_helper.from_array(array)
        elif name == "default":
            settings[f"default_{kind}"] = draw.maybe(array.item())
        else:
            settings[f"{name}_{kind}s"] = array.tolist()
    return Case(x, version=version, refused=refused, **settings, **like(values))
