"""Words the lists of names in notes, so that a model with hundreds of outputs gets short ones."""

from collections.abc import Mapping, Sequence

from encircle.errors import first_few


def outputs_in_words(names: Sequence[str]) -> str:
    """Name the outputs as the singular subject of a sentence."""
    listed = first_few([f"'{name}'" for name in names])
    return f"output {listed}" if len(names) == 1 else f"each of the outputs {listed}"


def notes_by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """Turn a reason for each output into one note for each reason, with the outputs that it holds for."""
    outputs: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        outputs.setdefault(reason, []).append(name)
    return {f"{outputs_in_words(names)} {reason}": names for reason, names in outputs.items()}
