"""Every attribute and input of `ai.onnx.ml` and `com.microsoft` is compared with onnxruntime, or refused by name."""

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from encircle.frontend.lowering.engine.registry import LOWERINGS
from encircle.frontend.lowering.supported import register_all
from helpers.checks import assert_same, refusal, run_onnx
from helpers.foreign_models import converted_results
from helpers.operator_cases import GENERATORS, drawn_case

TEXT = ("a", "b"), "text"
ONLY_ON_GPUS = {"do_rotary": 1, "past_present_share_buffer": 1}
REFUSED = {
    "ai.onnx.ml::LabelEncoder": {"classes_strings": TEXT, "keys_strings": TEXT, "values_strings": TEXT},
    "ai.onnx.ml::LinearClassifier": {"classlabels_strings": TEXT},
    "ai.onnx.ml::OneHotEncoder": {"cats_strings": TEXT},
    "ai.onnx.ml::SVMClassifier": {"classlabels_strings": TEXT},
    "ai.onnx.ml::SVMRegressor": {"post_transform": "LOGISTIC"},
    "ai.onnx.ml::TreeEnsembleClassifier": {"classlabels_strings": TEXT},
    "com.microsoft::Attention": ONLY_ON_GPUS | {"past_sequence_length": np.int32(1), "unidirectional": 2},
    "com.microsoft::GroupQueryAttention": {
        "k_quant_type": "PER_TENSOR",
        "v_quant_type": "PER_TENSOR",
        "k_scale": np.float32([1]),
        "v_scale": np.float32([1]),
        "kv_cache_bit_width": 8,
        "local_window_size": 0,
        "query_seqlens": np.int32([1]),
        "rotary_interleaved": 2,
        "sliding_window_cache": 1,
    },
    "com.microsoft::MatMulNBits": {"weight_prepacked": 1},
    "com.microsoft::MultiHeadAttention": {"past_sequence_length": np.int32(1), "cache_indirection": np.int32([[[0]]])},
    "com.microsoft::QAttention": ONLY_ON_GPUS,
    "com.microsoft::RotaryEmbedding": {"scale": 2.0, "interleaved": 2},
}
"""These values of attributes and inputs are refused. The message holds the name, or the words beside the value."""
WITHOUT_CPU_KERNEL = {
    "com.microsoft::BiasAdd": "X bias skip",
    "com.microsoft::BiasSplitGelu": "X bias",
    "com.microsoft::GemmFastGelu": "X W bias",
    "com.microsoft::GroupQueryAttention": "q_norm_weight k_norm_weight q_norm_epsilon k_norm_epsilon qk_norm_epsilon",
    "com.microsoft::QLinearReduceMean": (
        "data data_scale data_zero_point reduced_scale reduced_zero_point axes keepdims"
    ),
}
"""The other files of this folder compare these with the standard operators that they stand for."""
ONLY_FOR_TEXT = {"default_string"}

register_all()
SCHEMAS = {
    f"{schema.domain}::{schema.name}": schema
    for schema in sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    if schema.domain in ("ai.onnx.ml", "com.microsoft") and f"{schema.domain}::{schema.name}" in LOWERINGS
}


def drawn_cases(operator):
    return [drawn_case(operator, seed) for seed in range(GENERATORS[operator][1])] if operator in GENERATORS else []


@pytest.mark.parametrize(
    ("operator", "seed"), [(operator, seed) for operator, (_, count) in GENERATORS.items() for seed in range(count)]
)
def test_a_drawn_node_agrees_with_onnxruntime(operator, seed, tmp_path):
    case = drawn_case(operator, seed)
    model, feeds = case.build(operator)
    if case.refused:
        assert case.refused in refusal(model, float32=True)
        return
    for got, want in zip(converted_results(model, feeds, tmp_path, float32=True), run_onnx(model, feeds), strict=True):
        if case.steps and want.dtype.kind != "f":
            np.testing.assert_allclose(got, want, rtol=0, atol=case.steps, strict=True)
        else:
            assert_same([got], [want], case.tolerance)


@pytest.mark.parametrize(("operator", "name"), [(operator, name) for operator in REFUSED for name in REFUSED[operator]])
def test_what_is_not_converted_is_refused_by_name(operator, name):
    refused_value = REFUSED[operator][name]
    refused_value, words = refused_value if isinstance(refused_value, tuple) else (refused_value, name)
    case = next(case for case in drawn_cases(operator) if not case.refused)
    inputs = [each.name for each in SCHEMAS[operator].inputs]
    if name in inputs:
        case.arguments = [*case.arguments, *[None] * (inputs.index(name) - len(case.arguments)), refused_value]
    else:
        case.keywords[name] = refused_value
    assert words in refusal(case.build(operator)[0], float32=True)


@pytest.mark.parametrize("operator", SCHEMAS)
def test_nothing_in_a_schema_is_left_out(operator):
    """An attribute counts only where it differs from its default."""
    schema = SCHEMAS[operator]
    inputs = [each.name for each in schema.inputs]
    covered = {*REFUSED.get(operator, ()), *WITHOUT_CPU_KERNEL.get(operator, "").split(), *ONLY_FOR_TEXT}
    for case in drawn_cases(operator):
        if not case.refused:
            [node] = case.build(operator)[0].graph.node
            covered |= {name for name, given in zip(inputs, node.input, strict=False) if given}
            covered |= {each.name for each in node.attribute if not is_default(each, schema)}
    assert {*inputs, *schema.attributes} - covered == set()


def is_default(attribute, schema):
    default = type(attribute).FromString(schema.attributes[attribute.name]._default_value)
    return bool(default.type) and helper.get_attribute_value(default) == helper.get_attribute_value(attribute)
