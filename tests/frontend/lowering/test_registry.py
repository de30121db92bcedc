"""The registry imports files of lowerings only until it has found an operator."""

from encircle.frontend.lowering.registry import LOWERINGS, load_families


def test_all_lowerings_of_an_operator_stand_in_one_file():
    load_families()
    files = {op_type: {each.function.__module__ for each in forms} for op_type, forms in LOWERINGS.items()}
    assert {op_type: names for op_type, names in files.items() if len(names) != 1} == {}
