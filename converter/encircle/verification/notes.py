"""Notes that many outputs share, said once."""

from collections.abc import Mapping, Sequence

_NAMES_SHOWN = 3


def outputs_in_words(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:_NAMES_SHOWN])
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"output {shown}" if len(names) == 1 else f"each of the outputs {shown}{rest}"


def said_once(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """A note for each reason, with the outputs that it holds for."""
    outputs: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        outputs.setdefault(reason, []).append(name)
    return {f"{outputs_in_words(names)} {reason}": names for reason, names in outputs.items()}
