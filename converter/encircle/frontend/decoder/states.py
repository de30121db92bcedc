"""Pairs each recurrent or convolution state of a decoder with the output that holds its next value."""

import re
from collections.abc import Mapping

from encircle.analysis.reach import downstream
from encircle.errors import UnsupportedError
from encircle.frontend.decoder.input_roles import unknown_input
from encircle.ir import Value

_WORDS_OF_TIME = {"past", "present", "key", "values", "prev", "next", "old", "new", "in", "out", "input", "output"}


def next_states(states: Mapping[str, Value], outputs: Mapping[str, Value]) -> dict[str, str]:
    """Return the name of the output that is fed back to each state.

    ONNX does not record this, so the names decide, as they do for an app. Where they do not, the layers do: the state
    of the last layer reaches only its own output, the one before reaches one more, and so on.
    """
    choices = {past: _candidates(past, state, outputs) for past, state in states.items()}
    pairs = {}
    while choices:
        past = min(choices, key=lambda each: len(choices[each]))
        match choices.pop(past):
            case []:
                raise unknown_input(past)
            case [name]:
                pairs[past] = name
                choices = {x: [other for other in names if other != name] for x, names in choices.items()}
            case [first, second, *_]:
                raise UnsupportedError(
                    f"--context cannot tell whether '{first}' or '{second}' is fed back to '{past}'",
                    hint="name each pair alike, as in past_h and present_h",
                )
    return pairs


def _candidates(past: str, state: Value, outputs: Mapping[str, Value]) -> list[str]:
    fitting = [name for name, value in outputs.items() if (value.shape, value.dtype) == (state.shape, state.dtype)]
    if named_alike := [name for name in fitting if _subject(name) == _subject(past)]:
        return named_alike
    reached = downstream([state])
    return [name for name in fitting if outputs[name] in reached]


def _subject(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z]+|\d+", name.lower()) if word not in _WORDS_OF_TIME]
