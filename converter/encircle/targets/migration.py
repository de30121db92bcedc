"""Target files from before the table `workarounds`, which get what every target got then."""

from typing import Any

AVOIDABLE = ("computed_output_sizes", "empty_tensors", "reread_outputs", "scalar_reshapes")
"""What their key `avoid` can list."""
_ALWAYS_APPLIED = (
    "branches_without_inputs",
    "early_preparation",
    "empty_outputs",
    "moved_loop_state",
    "shared_memory",
    "xnnpack_masked_sigmoids",
    "xnnpack_products_of_zero",
    "xnnpack_shared_transposes",
    "xnnpack_stale_addresses",
)
_BUILT_IN_THEN = ("circle", "gpu", "litert", "micro", "onert")


def migrated(settings: dict[str, Any], extends: str | None) -> dict[str, Any]:
    """The settings of one file, with `workarounds`. A file that extends any other inherits them from that one."""
    implied = {}
    if "workarounds" not in settings and extends in (None, *_BUILT_IN_THEN):
        implied = dict.fromkeys(_ALWAYS_APPLIED, True)
    if "avoid" in settings:
        implied |= {name: name in settings["avoid"] for name in AVOIDABLE}
    return settings | {"workarounds": implied | settings.get("workarounds", {})}
