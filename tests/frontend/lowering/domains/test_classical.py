"""Real exports of scikit-learn and XGBoost, and the forms of `ai.onnx.ml` that they do not write."""

import tempfile
import warnings

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, neural_network, pipeline, preprocessing, svm, tree

import encircle
from helpers.checks import Fed, check, floats, refusal
from helpers.foreign_models import foreign

X = floats(90, 4) * np.float32([1, 5, 0.5, 2]) + np.float32([0, 10, 0, -3])
TARGET = X[:, 0] * X[:, 2] + np.sin(X[:, 1]) + X[:, 3] / 4
UNSEEN = X[:40] + floats(40, 4) / 2
FOREST = {"n_estimators": 5, "random_state": 0}


def classes(count):
    return np.int64([3, 7, 8, 20])[np.digitize(TARGET, np.quantile(TARGET, np.arange(1, count) / count))]


def exported(estimator, y=None, x=X, zipmap=False):
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(x, y)
        has_zipmap = hasattr(estimator, "classes_") and not isinstance(estimator, svm.LinearSVC)
        return to_onnx(estimator, x[:1], options={"zipmap": zipmap} if has_zipmap else None)


def name_of(estimator):
    return type(estimator).__name__


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LogisticRegression(),
        linear_model.RidgeClassifier(),
        svm.LinearSVC(),
        svm.SVC(),
        svm.SVC(kernel="poly", probability=True, random_state=0),
        svm.SVC(kernel="sigmoid", gamma=0.01),
        svm.SVC(kernel="linear"),
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(**FOREST),
        ensemble.GradientBoostingClassifier(**FOREST),
        pipeline.make_pipeline(preprocessing.StandardScaler(), neural_network.MLPClassifier(8, random_state=0)),
    ],
    ids=name_of,
)
def test_classifiers(estimator, count):
    centre = X.mean(0)  # Otherwise the sums of an SVM cancel, and onnxruntime's rounding shows.
    check(exported(estimator, classes(count), X - centre), {"X": UNSEEN - centre}, tolerance=1e-4)


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LinearRegression(),
        svm.SVR(),
        svm.OneClassSVM(),
        ensemble.ExtraTreesRegressor(**FOREST),
        ensemble.GradientBoostingRegressor(**FOREST),
        preprocessing.RobustScaler(),
        preprocessing.Binarizer(threshold=0.5),
        *(preprocessing.Normalizer(norm) for norm in ("l1", "l2", "max")),
    ],
    ids=name_of,
)
def test_regressors_and_transformers(estimator):
    check(exported(estimator, TARGET), {"X": UNSEEN}, tolerance=1e-4)


def with_gaps(x):
    return np.where(floats(*x.shape, seed=5) > 1, np.float32("nan"), x)


def test_imputer():
    check(exported(impute.SimpleImputer(), x=with_gaps(X)), {"X": with_gaps(UNSEEN)})


def test_one_hot_encoder():
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    check(exported(encoder, x=np.int64([[1, 5], [2, 7], [4, 5]])), {"X": np.int64([[4, 7], [3, 5]])})


@pytest.mark.parametrize("count", [0, 2, 4])
def test_xgboost_with_missing_values(count):
    xgboost, onnxmltools = pytest.importorskip("xgboost"), pytest.importorskip("onnxmltools")
    kind, y = (xgboost.XGBClassifier, np.unique(classes(count), return_inverse=True)[1]) if count else (None, TARGET)
    booster = (kind or xgboost.XGBRegressor)(n_estimators=4, max_depth=3, n_jobs=1).fit(with_gaps(X), y)
    declared = [("X", onnxmltools.convert.common.data_types.FloatTensorType([None, 4]))]
    check(onnxmltools.convert_xgboost(booster, initial_types=declared), {"X": with_gaps(UNSEEN)})


def test_zipmap_is_refused_with_the_outputs_that_leave_it_out():
    model = exported(linear_model.LogisticRegression(), classes(4), zipmap=True)
    outputs = refusal(model).rpartition("--outputs ")[2].split()[0].split(",")
    assert outputs == ["output_label", "probabilities"]
    assert refusal(model, outputs=["output_probability"])
    with tempfile.TemporaryDirectory() as folder:
        encircle.convert(model, f"{folder}/model.tflite", outputs=outputs, verify=True)


def test_labels_of_text_are_refused():
    assert "labels are text" in refusal(exported(svm.LinearSVC(), np.array(["a", "b"] * 45)))


def ml(op_type, *arguments, version=3, **keywords):
    return foreign(f"ai.onnx.ml::{op_type}", *arguments, version=version, **keywords)


MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
STEPS = np.float32([[0, 1], [1, 0], [2, 2], [np.nan, 1], [1, np.nan], [-1, 0]])


def stumps(kind, ids, weights, **changes):
    """Return a tree of one branch for each mode, and one that is a single leaf."""
    nodes = {
        "nodes_treeids": [*np.repeat(range(6), 3).tolist(), 6],
        "nodes_nodeids": [0, 1, 2] * 6 + [0],
        "nodes_modes": [name for mode in MODES for name in (f"BRANCH_{mode}", "LEAF", "LEAF")] + ["LEAF"],
        "nodes_featureids": [0, 0, 0, 1, 0, 0] * 3 + [0],
        "nodes_values": [1.0] * 19,
        "nodes_truenodeids": [1, 0, 0] * 6 + [0],
        "nodes_falsenodeids": [2, 0, 0] * 6 + [0],
        "nodes_missing_value_tracks_true": [1, 0, 0] * 3 + [0] * 10,
    }
    leaves = {"treeids": [*np.repeat(range(6), 2).tolist(), 6], "nodeids": [1, 2] * 6 + [0]}
    leaves |= {"ids": np.resize(ids, 13).tolist(), "weights": weights.tolist()}
    return nodes | {f"{kind}_{name}": column for name, column in leaves.items()} | changes


@pytest.mark.parametrize(
    ("aggregate", "transform"),
    [("SUM", "SOFTMAX"), ("AVERAGE", "LOGISTIC"), ("MIN", "NONE"), ("MAX", "SOFTMAX_ZERO"), ("AVERAGE", "PROBIT")],
)
def test_every_mode_aggregate_and_transform(aggregate, transform):
    trees = stumps("target", [0, 1, 2], floats(13, low=0.1, high=0.9), base_values=[0.1, 0.2, 0.1, 0.0])
    targets = 3 if transform == "PROBIT" else 4
    trees |= {"n_targets": targets, "base_values": trees["base_values"][:targets]}
    model = ml("TreeEnsembleRegressor", STEPS, aggregate_function=aggregate, post_transform=transform, **trees)
    check(*model, tolerance=1e-4)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("base", [None, [0.1]])
@pytest.mark.parametrize("low", [-0.15, 0.0])
def test_two_classes(low, base, transform):
    trees = stumps("class", [0], floats(13, low=low, high=0.15), base_values=base, classlabels_int64s=[4, 9])
    check(*ml("TreeEnsembleClassifier", STEPS, post_transform=transform, outputs=2, types=[TensorProto.INT64], **trees))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"nodes_truenodeids": [0] * 19}, "cycle"),
        ({"nodes_truenodeids": [7] * 19}, "tree 0 has no node 7"),
        ({"nodes_featureids": [2] * 19}, "reads a feature"),
        ({"nodes_values": [1.0]}, "differ in length"),
        ({"nodes_modes": None}, "'nodes_modes' is missing"),
        ({"nodes_colours": [1]}, "'nodes_colours' is not supported"),
        ({"n_targets": 1}, "a target beyond"),
        ({"n_targets": 2**30}, "limit"),
    ],
)
def test_broken_trees_are_refused(changes, words):
    trees = stumps("target", [0, 1], floats(13), n_targets=2) | changes
    assert words in refusal(ml("TreeEnsembleRegressor", STEPS, **trees)[0])


def test_a_class_without_votes_is_not_the_label():
    trees = stumps("class", [0, 1, 2], floats(13, low=-1, high=-0.1), classlabels_int64s=[1, 2, 3, 4])
    check(*ml("TreeEnsembleClassifier", STEPS, outputs=2, types=[TensorProto.INT64], **trees))


def test_two_classes_with_two_scores_are_refused():
    trees = stumps("class", [0, 1], floats(13), classlabels_int64s=[4, 9])
    assert "disagree" in refusal(ml("TreeEnsembleClassifier", STEPS, outputs=2, types=[TensorProto.INT64], **trees)[0])


def test_tree_ensemble_with_sets():
    tensors = {
        "nodes_modes": np.uint8([0, 6, 6]),
        "nodes_splits": np.float32([1, 0, 0]),
        "membership_values": np.float32([0, 3, np.nan, 2, np.nan]),
        "leaf_weights": np.float32([1, 10, 100, 1000]),
    }
    branches = {"nodes_truenodeids": [1, 0, 2], "nodes_falsenodeids": [2, 1, 3], "nodes_featureids": [0, 1, 1]}
    branches |= {"nodes_trueleafs": [0, 1, 1], "nodes_falseleafs": [0, 1, 1], "tree_roots": [0]}
    tensors = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    check(*ml("TreeEnsemble", STEPS, version=5, n_targets=2, leaf_targetids=[0, 1, 0, 1], **branches, **tensors))


def test_one_score_for_two_classes():
    attributes = {"coefficients": [0.5, -1.0, 2.0, 0.1], "intercepts": [9.0], "classlabels_ints": [2, 5]}
    check(*ml("LinearClassifier", UNSEEN, outputs=2, types=[TensorProto.INT64], **attributes))


@pytest.mark.parametrize(
    ("op_type", "x", "attributes", "words"),
    [
        ("Scaler", floats(2, 3, 1), {"offset": [1.0, 2.0, 3.0], "scale": [1.0] * 3}, "do not fit the features"),
        ("Imputer", floats(2, 4, 3), {"imputed_value_floats": [1.0, 2.0, 3.0]}, "do not fit the features"),
        ("OneHotEncoder", floats(2), {"cats_int64s": [1, 0, 1]}, "repeated"),
        ("LinearRegressor", floats(2, 1), {"coefficients": [1.0, 2.0], "intercepts": [5.0], "targets": 2}, "offsets"),
    ],
)
def test_what_onnxruntime_reads_in_its_own_way_is_refused(op_type, x, attributes, words):
    assert words in refusal(ml(op_type, x, **attributes)[0])


def test_a_vote_of_zero_beats_no_vote():
    trees = stumps("class", [1, 2], np.zeros(13), classlabels_int64s=[1, 2, 3])
    check(*ml("TreeEnsembleClassifier", STEPS, outputs=2, types=[TensorProto.INT64], **trees))


def test_lookups():
    ids, as_integers = np.int64([[3, 1], [7, 2]]), {"types": [TensorProto.INT64]}
    check(*ml("LabelEncoder", ids, keys_int64s=[1, 2, 3], values_floats=[0.5, 1.5, 2.5], default_float=9.0))
    check(*ml("LabelEncoder", STEPS, version=4, keys_floats=[1.0, np.nan], values_int64s=[5, 6], **as_integers))
    check(*ml("Imputer", ids, imputed_value_int64s=[8, 9], replaced_value_int64=7, **as_integers))
    check(*ml("ArrayFeatureExtractor", floats(2, 3, 8), Fed(ids)))
    check(*ml("FeatureVectorizer", floats(2, 3), Fed(floats(2, 2)), inputdimensions=[2, 4]))
