"""A target file means what it extends, and files from before the table `workarounds` keep their cures."""

from dataclasses import replace

import pytest

from encircle.targets.loading import built_in_names, load_target
from helpers.checks import check
from targets.workarounds.test_listing import TIMES_ZERO, target_file

ONCE_FOR_EVERY_TARGET = {
    "branches_without_inputs",
    "early_preparation",
    "empty_outputs",
    "moved_loop_state",
    "shared_memory",
    "xnnpack_masked_sigmoids",
    "xnnpack_products_of_zero",
    "xnnpack_shared_transposes",
    "xnnpack_stale_addresses",
}
STANDALONE = """
runtime = "litert"
avoid = ["empty_tensors"]

[format]
bindings = "ai_edge_litert.schema_py_generated"
identifier = "TFL3"

[operators]
MAXIMUM = true
MUL = true
PAD = true
"""


@pytest.mark.parametrize("name", built_in_names())
def test_extends_alone_means_exactly_the_base(name, tmp_path):
    extended, base = load_target(target_file(tmp_path, f"extends = '{name}'")), load_target(name)
    assert replace(extended, name=name) == base


@pytest.mark.parametrize(
    ("text", "has_delegate"),
    [
        ("workarounds.slow_kernels = false", True),
        ("runtime = 'litert'\nformat.large_files = false", True),
        ("delegate = false", False),
        ("operators.SIN = false", False),
        ("tensors.rank = 4", False),
        ("runtime = 'micro'", False),
        ("format.identifier = 'NPU1'", False),
    ],
)
def test_only_the_same_consumer_inherits_the_delegate(text, has_delegate, tmp_path):
    target = load_target(target_file(tmp_path, f"extends = 'litert'\n{text}"))
    assert target.delegate == (load_target("litert").delegate if has_delegate else None)


def test_old_file_that_extends_nothing_keeps_its_cures(tmp_path):
    path = target_file(tmp_path, STANDALONE)
    assert set(load_target(path).workarounds) == ONCE_FOR_EVERY_TARGET | {"empty_tensors"}
    assert check(TIMES_ZERO, target=path)["PAD"] == 1


@pytest.mark.parametrize(
    ("base", "text"),
    [
        ("micro", "runtime = 'litert'"),
        ("circle", "[format]\nbindings = 'ai_edge_litert.schema_py_generated'\nidentifier = 'TFL3'"),
        ("litert", "[format]\nbindings = 'circle_schema.v0_10.circle'\nidentifier = 'CIR0'"),
    ],
)
def test_old_file_with_another_runtime_or_format_keeps_its_cures(base, text, tmp_path):
    target = load_target(target_file(tmp_path, f"extends = '{base}'\n{text}"))
    assert set(target.workarounds) == ONCE_FOR_EVERY_TARGET | set(load_target(base).workarounds)


def test_file_with_the_table_gets_no_more_than_it_lists(tmp_path):
    path = target_file(tmp_path, STANDALONE + "[workarounds]\nshared_memory = true")
    assert set(load_target(path).workarounds) == {"empty_tensors", "shared_memory"}


def test_avoid_replaces_the_inherited_list(tmp_path):
    listed = load_target(target_file(tmp_path, "extends = 'onert'\navoid = ['empty_tensors']")).workarounds
    assert "empty_tensors" in listed
    assert not {"computed_output_sizes", "reread_outputs", "scalar_reshapes"} & set(listed)
