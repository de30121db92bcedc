"""Runs a file on LiteRT's GPU accelerator, with the CPU behind it. A software Vulkan driver can stand in for a GPU."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from encircle.errors import StageError
from encircle.runtimes.process import Ending
from encircle.runtimes.runner import Array, RunError, Runner, Runs

Slot = dict[str, Any]
"""This is the interpreter's description of an input or an output."""
_NO_ADAPTER = "it found no GPU adapter"
_CAUSE = "AcceleratorError: "
"""This marks the line that explains a failure, since the accelerator prints more as it shuts down."""
SOFTWARE_DRIVER = (
    "apt-get install libvulkan1; micromamba create -y -p lavapipe -c conda-forge mesa-lavapipe; "
    "export VK_ICD_FILENAMES=$(echo $PWD/lavapipe/share/vulkan/icd.d/*.json) XDG_RUNTIME_DIR=/tmp"
)
_DECLINED = re.compile(r"not supported by GPU delegate:\n(.*?)^[^\n]*will run on the GPU", re.DOTALL | re.MULTILINE)
_INVALID_SHADER = re.compile(r"Validation error: (.*)")


class NoAdapterError(StageError):
    """This machine has neither a GPU nor a software driver."""


class Accelerator(Runner):
    title = "LiteRT's GPU accelerator"
    package = "ai-edge-litert"
    tolerance = 2e-3  # The sines, logarithms and powers of shaders are less exact.

    def __init__(self, *, half: bool = False, may_be_half: bool = False) -> None:
        """`may_be_half` says that apps may also run the file in float16."""
        self.half, self.may_be_half = half, may_be_half
        self.remark = "in float16" if half else "in float32"

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        try:
            session = Session(model, half=self.half)
            for inputs in runs:
                yield from session.run(inputs)
        except (RuntimeError, ValueError) as error:
            raise RuntimeError(f"{_CAUSE}{error}") from None

    def failure(self, ending: Ending) -> RunError | StageError:
        if ending.exception == _CAUSE + _NO_ADAPTER:
            return NoAdapterError(_NO_ADAPTER)
        if ending.exception.startswith(_CAUSE):
            ending.last_lines = [ending.exception.removeprefix(_CAUSE)]
        return super().failure(ending)


class Session:
    """A file that is loaded on the accelerator. `declined` are the kinds of operator that this leaves to the CPU."""

    def __init__(self, path: str, *, half: bool, environment: object = None) -> None:
        from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

        self.inputs, self.outputs = edges_of(path)
        options = Options(
            HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=GpuOptions(enforce_f32=not half)
        )
        with _captured_stderr() as log:
            try:
                self.model = CompiledModel.from_file(path, options=options, environment=environment)
            finally:
                said = _text(log)
                if environment is None and "Selected adapter" not in said:  # A shared environment says so only once.
                    raise RuntimeError(_NO_ADAPTER)
        # The DEQUANTIZE of float16 weights is listed without a reason, although its readers take those weights.
        self.declined = set(re.findall(r"^(\w+): \S", "".join(_DECLINED.findall(said)), re.MULTILINE))

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        signature = self.model.get_signature_by_index(0)["key"]
        given = {key: self.model.create_input_buffer_by_name(signature, key) for key, _ in self.inputs}
        taken = {key: self.model.create_output_buffer_by_name(signature, key) for key, _ in self.outputs}
        for (key, _), array in zip(self.inputs, arrays, strict=True):
            given[key].write(np.ascontiguousarray(array).reshape(-1).view(_carrier(array.dtype)))
        with _captured_stderr():
            self.model.run_by_name(signature, given, taken)
            return [_read(taken[key], slot) for key, slot in self.outputs]


def edges_of(path: str) -> tuple[list[tuple[str, Slot]], list[tuple[str, Slot]]]:
    """Return the inputs and the outputs of a file's first signature, each with its key."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    described = Interpreter(path, experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    signature = next(iter(described._get_full_signature_list().values()), None)
    inputs = _keyed(described.get_input_details(), signature and signature["inputs"])
    return inputs, _keyed(described.get_output_details(), signature and signature["outputs"])


def _keyed(slots: Sequence[Slot], indices: Mapping[str, int] | None) -> list[tuple[str, Slot]]:
    """Pair each tensor with its key in the signature, or with its name in a file without a signature."""
    keys = {index: key for key, index in (indices or {}).items()}
    return [(keys.get(slot["index"], str(slot["name"])), slot) for slot in slots]


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which values pass through Python's buffers. Those take few types, so others pass as bytes."""
    return dtype if dtype.name in ("float32", "float16", "int32", "int8", "uint8", "bool") else np.dtype(np.uint8)


def _read(buffer: Any, slot: Slot) -> Array:
    dtype, carrier = np.dtype(slot["dtype"]), _carrier(np.dtype(slot["dtype"]))
    count = int(np.prod(slot["shape"])) * dtype.itemsize // carrier.itemsize
    return np.asarray(buffer.read(count, carrier)).view(dtype).reshape(slot["shape"])


@contextmanager
def _captured_stderr() -> Iterator[IO[bytes]]:
    """Capture what the accelerator prints, and raise on an invalid shader, after which it would give zeros."""
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            sys.stderr.write(said := _text(log))
    if invalid := _INVALID_SHADER.search(said):
        raise RuntimeError(f"the driver rejects a shader or a buffer: {invalid[1]}")


def _text(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")
