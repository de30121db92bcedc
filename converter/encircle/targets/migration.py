"""Opens target files from before the table `workarounds`, and keeps the cures that they got then."""

from typing import Any

AVOIDABLE = ("computed_output_sizes", "empty_tensors", "reread_outputs", "scalar_reshapes")
"""The older key `avoid` can list these workarounds."""
_ONCE_ALWAYS_APPLIED = (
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


def migrated(tables: dict[str, Any], *, has_base_runtime: bool) -> dict[str, Any]:
    """Return the tables of one file with the table `workarounds` that they imply.

    A file that keeps the runtime and the format of its base needs only the workarounds that it inherits. Any other
    file without the table gets those that once ran for every target.
    """
    implied = {}
    if "workarounds" not in tables and not has_base_runtime:
        implied = dict.fromkeys(_ONCE_ALWAYS_APPLIED, True)
    if "avoid" in tables:
        implied |= {name: name in tables["avoid"] for name in AVOIDABLE}
    return tables | {"workarounds": implied | tables.get("workarounds", {})}
