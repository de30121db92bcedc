"""Faults of consumers that no single operator shows, and the rewrites or refusals that avoid them."""

import importlib
from collections.abc import Callable

_MODULES = {
    "branches_without_inputs": "one",
    "computed_output_sizes": "micro",
    "constant_matrices": "one",
    "early_preparation": "litert",
    "empty_outputs": "litert",
    "empty_selections": "litert",
    "empty_tensors": "micro",
    "float16_epsilons": "float16",
    "float16_factors": "float16",
    "float16_logarithms": "float16",
    "float16_squares": "float16_squares",
    "float16_sums": "float16_sums",
    "float16_variances": "float16_sums",
    "float16_underflow": "float16_underflow",
    "float_models": "micro",
    "gpu_channel_scales": "gpu",
    "gpu_constants": "gpu_constants",
    "gpu_leaving_tensors": "gpu",
    "gpu_low_maxima": "gpu_low_values",
    "gpu_infinite_scores": "gpu_low_values",
    "gpu_merged_operators": "gpu",
    "gpu_same_operands": "gpu",
    "gpu_scalars": "gpu",
    "gpu_spare_channels": "gpu",
    "gpu_strided_pointwise": "gpu",
    "huge_masks": "one",
    "int64_edges": "micro",
    "moved_loop_state": "litert",
    "reread_outputs": "one",
    "scalar_reshapes": "one",
    "shared_memory": "litert",
    "slow_kernels": "litert",
    "xnnpack_empty_batches": "xnnpack",
    "xnnpack_masked_sigmoids": "xnnpack",
    "xnnpack_products_of_zero": "xnnpack",
    "xnnpack_shared_transposes": "xnnpack",
    "xnnpack_stale_addresses": "xnnpack_partitions",
    "xnnpack_strided_slices": "xnnpack",
    "xnnpack_unchecked_transposes": "xnnpack",
}
NAMES = sorted(_MODULES)


def workaround(name: str) -> Callable[..., None]:
    apply: Callable[..., None] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return apply
