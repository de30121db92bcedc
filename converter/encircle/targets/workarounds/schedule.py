"""Lists every workaround in the order in which it runs. `driver/passes.py` places the slots among the passes."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from encircle.ir import Graph
from encircle.targets.spec.target import Target
from encircle.targets.workarounds import compiled_model, float16, gpu, litert, micro, one, one_optimizer, web, xnnpack
from encircle.targets.workarounds.float16_squares import float16_squares
from encircle.targets.workarounds.float16_sums import float16_sums, float16_variances
from encircle.targets.workarounds.float16_underflow import float16_underflow
from encircle.targets.workarounds.gpu_cache_names import gpu_cache_names
from encircle.targets.workarounds.gpu_constants import gpu_constants, gpu_shared_constants, web_constant_indices
from encircle.targets.workarounds.gpu_low_values import gpu_infinite_scores, gpu_low_maxima
from encircle.targets.workarounds.one_dimensions import guessed_dimensions
from encircle.targets.workarounds.rulers import compiled_model_sizes
from encircle.targets.workarounds.xnnpack_partitions import xnnpack_stale_addresses
from encircle.targets.workarounds.xnnpack_speed import xnnpack_int8_hard_swish, xnnpack_narrow_upsampling

Apply = Callable[[Graph, Target], None]


class Consumer(Enum):
    """Says whose fault a workaround avoids."""

    TARGET = auto()
    XNNPACK = auto()
    """A file for a target that lists such a workaround is verified with XNNPACK."""
    GPU = auto()
    """The workaround also runs for a target that lists it in its table `delegate`."""


class Workaround(NamedTuple):
    """A target file lists a workaround under the name of its function."""

    apply: Apply
    consumer: Consumer = Consumer.TARGET
    after: Collection[Apply] = ()
    """These must run earlier: they make or remove what this one looks for, or this one hides what they look for."""

    @property
    def name(self) -> str:
        return self.apply.__name__


ALL: dict[str, Workaround] = {}


class Slot:
    """Holds workarounds that run one after another. The slots below are declared in the order in which they run."""

    def __init__(self, *workarounds: Workaround) -> None:
        self.workarounds = workarounds
        for each in workarounds:
            for earlier in each.after:
                assert earlier.__name__ in ALL, f"{each.name} must follow {earlier.__name__}"
            ALL[each.name] = each

    def listed_by(self, target: Target) -> Iterator[tuple[Workaround, Target]]:
        """Yield each workaround that the target asks for, with the target or delegate whose fault it avoids."""
        delegated = target.as_delegated()
        for each in self.workarounds:
            consumer = delegated if each.consumer is Consumer.GPU else target
            if each.name in consumer.workarounds:
                yield each, consumer


_GPU, _XNNPACK = Consumer.GPU, Consumer.XNNPACK

INPUTS_AND_OUTPUTS = Slot(Workaround(micro.int64_edges), Workaround(web.web_edges))
MASKS = Slot(Workaround(one.huge_masks))
BEFORE_FOLDING = Slot(
    Workaround(one.huge_clamps),
    Workaround(compiled_model.compiled_model_upsampling),
    Workaround(float16_variances, _GPU),
    Workaround(float16_sums, _GPU, after=[float16_variances]),
)
UNQUANTIZED = Slot(Workaround(micro.float_models))
BEFORE_SATURATION = Slot(Workaround(gpu_infinite_scores, _GPU, after=[one.huge_masks]))
BEFORE_FIT = Slot(
    Workaround(xnnpack.xnnpack_masked_sigmoids, _XNNPACK, after=[one.huge_masks]),
    Workaround(xnnpack.xnnpack_empty_batches, _XNNPACK),
    Workaround(float16.float16_logarithms, _GPU),
    Workaround(
        float16.float16_factors, _GPU, after=[float16_sums, gpu_infinite_scores, xnnpack.xnnpack_masked_sigmoids]
    ),
    Workaround(float16_underflow, _GPU, after=[float16.float16_factors]),
    Workaround(float16_squares, _GPU, after=[float16_variances, float16_sums, float16_underflow]),
    Workaround(gpu.gpu_layer_norms, _GPU, after=[float16_variances, float16_sums, float16_underflow]),
    Workaround(float16.float16_epsilons, _GPU, after=[float16_underflow, float16_squares]),
    Workaround(gpu_low_maxima, _GPU, after=[float16_underflow]),
    Workaround(gpu.gpu_strided_pointwise, _GPU),
    Workaround(one.constant_matrices),
    Workaround(one.flat_rows),
    Workaround(litert.slow_kernels, after=[float16_squares]),
    Workaround(xnnpack.xnnpack_single_rows, _XNNPACK, after=[float16_sums]),
    Workaround(xnnpack.xnnpack_strided_slices, _XNNPACK),
    Workaround(xnnpack_narrow_upsampling, _XNNPACK, after=[float16_underflow, float16_squares]),
    Workaround(xnnpack_int8_hard_swish, _XNNPACK),
)
"""These may emit any operator, since `fit` follows. Those of later slots must emit what the target has."""
AFTER_FIT = Slot(Workaround(xnnpack.xnnpack_unchecked_transposes, _XNNPACK, after=[xnnpack.xnnpack_strided_slices]))
BEFORE_SIZES = Slot(
    Workaround(litert.moved_loop_state),
    Workaround(litert.empty_selections),
    Workaround(one_optimizer.o1_constants),
    Workaround(one_optimizer.o1_statistics),
    Workaround(one_optimizer.o1_neighbours, after=[one_optimizer.o1_constants]),
    Workaround(one.constant_outputs, after=[one_optimizer.o1_constants]),
)
RULERS = Slot(Workaround(compiled_model_sizes, after=[litert.moved_loop_state, litert.empty_selections]))
GPU_SCALARS = Slot(Workaround(gpu.gpu_scalars, _GPU, after=[litert.moved_loop_state]))
GPU_OPERANDS = Slot(
    Workaround(gpu.gpu_channel_scales, _GPU),
    Workaround(gpu.gpu_merged_operators, _GPU, after=[xnnpack.xnnpack_empty_batches, gpu_low_maxima]),
    Workaround(gpu_constants, _GPU, after=[gpu.gpu_channel_scales]),
    Workaround(gpu_shared_constants, _GPU, after=[gpu.gpu_channel_scales]),
    Workaround(web_constant_indices, after=[gpu_constants]),
    Workaround(gpu.gpu_same_operands, _GPU, after=[gpu_constants, gpu_shared_constants]),
    Workaround(gpu.gpu_spare_channels, _GPU),
    Workaround(gpu_cache_names, _GPU),
)
"""For an optional delegate these run before `GPU_SCALARS`, so none of them may depend on that slot."""
_ADDING_RESHAPES = [litert.moved_loop_state, gpu_constants, gpu.gpu_spare_channels]
_ADDING_PRODUCTS = [gpu.gpu_merged_operators, gpu.gpu_same_operands]
COPIES = Slot(
    Workaround(litert.early_preparation, after=[gpu_constants, gpu.gpu_same_operands]),
    Workaround(one.branches_without_inputs, after=[litert.early_preparation]),
    Workaround(guessed_dimensions, after=[litert.early_preparation]),
    Workaround(xnnpack_stale_addresses, _XNNPACK, after=[*_ADDING_RESHAPES, *_ADDING_PRODUCTS]),
    Workaround(xnnpack.xnnpack_shared_transposes, _XNNPACK, after=[gpu.gpu_same_operands]),
    Workaround(xnnpack.xnnpack_products_of_zero, _XNNPACK),
    Workaround(litert.shared_memory, after=[*_ADDING_RESHAPES, *_ADDING_PRODUCTS, guessed_dimensions]),
    Workaround(litert.empty_outputs),
    Workaround(compiled_model.compiled_model_top_k),
    Workaround(
        compiled_model.compiled_model_outputs,
        after=[litert.early_preparation, litert.empty_outputs, compiled_model.compiled_model_top_k],
    ),
    Workaround(one.reread_outputs, after=[litert.empty_outputs]),
    Workaround(one.copied_constants),
    Workaround(one.scalar_gathers, after=[litert.moved_loop_state, one.reread_outputs]),
    Workaround(one.scalar_reshapes, after=[litert.moved_loop_state, one.reread_outputs]),
    Workaround(
        gpu.gpu_leaving_tensors,
        _GPU,
        after=[*_ADDING_RESHAPES, *_ADDING_PRODUCTS, gpu.gpu_scalars, xnnpack_stale_addresses, litert.shared_memory],
    ),
)
REFUSALS = Slot(
    Workaround(micro.empty_tensors), Workaround(micro.computed_output_sizes), Workaround(web.web_quantized_edges)
)
NOTES = Slot(Workaround(compiled_model.compiled_model_buffers))

_DIRECT_ONLY = (
    compiled_model.compiled_model_buffers,
    compiled_model.compiled_model_outputs,
    compiled_model.compiled_model_top_k,
    compiled_model_sizes,
    xnnpack_stale_addresses,
)


def without_direct_workarounds(target: Target) -> Target:
    """Drop the workarounds that rest on the exact tensors of a file, which TensorFlow's converter does not keep."""
    dropped = {apply.__name__ for apply in _DIRECT_ONLY}
    return replace(target, workarounds=tuple(name for name in target.workarounds if name not in dropped))
