"""Runs a file under LiteRT's profiler, which also times XNNPACK's kernels. Only LiteRT's C API offers it."""

import ctypes
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from encircle.runtimes.litert import LiteRT
from encircle.runtimes.runner import Runs
from encircle.runtimes.timing import Job, Latencies, first_run, interleaved

_CPU, _HOST_MEMORY, _FOR_WRITING = 1, 1, 1
_OPERATOR_EVENT, _KERNEL_EVENT = 2, 8
_CPU_OPTIONS = (b"xnnpack", b"cpu_options", b"cpu_delegate")
"""Each release of LiteRT knows the options of the CPU by one of these names, and ignores the others."""
_MAX_RANK = 8
_MOST_ROUNDS = 200
_KEEP = ctypes.CFUNCTYPE(None, c_void_p)(lambda payload: None)


class Event(NamedTuple):
    """The time of one of LiteRT's own operators, or of one kernel in a partition of XNNPACK."""

    name: str
    seconds: float
    operator: int | None
    """This is the operator's index in its subgraph. XNNPACK does not say for which operator a kernel stands."""


class Profiles(Latencies):
    """It yields the events of each job, in the order in which they run and each with its least time."""

    def run(self, model: str, runs: Runs) -> Iterator[Any]:
        list(runs)  # A failure from here on is worded as one to run the model.
        files: dict[Hashable, _Compiled] = {}
        for job in self.jobs:
            if job.file not in files:
                files[job.file] = _Compiled(job, self.threads)
        calls = [files[job.file].call_of(job) for job in self.jobs]
        for rounds in interleaved(calls, self.seconds, _MOST_ROUNDS):
            yield [min(events, key=lambda event: event.seconds) for events in zip(*rounds, strict=True)]


class _RawEvent(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("type", c_int),
        ("start", c_uint64),
        ("microseconds", c_uint64),
        ("memory", c_size_t * 6),
        ("operator", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int),
    )


class _TensorType(ctypes.Structure):
    _fields_ = (("element", c_int), ("rank", c_uint32), ("sizes", c_int * _MAX_RANK), ("strides", c_uint32 * _MAX_RANK))


class _Compiled:
    """A file that is loaded with the profiler on. It lives as long as its process, so it frees nothing."""

    def __init__(self, job: Job, threads: int) -> None:
        import ai_edge_litert

        assert isinstance(job.runner, LiteRT)
        self._interpreter = job.runner.load(job.path)
        self._library = ctypes.CDLL(str(next(Path(ai_edge_litert.__file__).parent.glob("libLiteRt.*"))))
        self._environment = self._made("CreateEnvironment", 0, None)
        self._model = self._made("CreateModelFromFile", self._environment, job.path.encode())
        options = self._made("CreateOptions")
        self._call("SetOptionsHardwareAccelerators", options, _CPU)
        cpu = f'num_threads = {threads}\nkernel_mode = "{"xnnpack" if job.runner.xnnpack else "builtin"}"\n'.encode()
        self._settings = {b"runtime_options_string": b"enable_profiling = true\n", **dict.fromkeys(_CPU_OPTIONS, cpu)}
        for name, text in self._settings.items():
            self._call("AddOpaqueOptions", options, self._made("CreateOpaqueOptions", name, text, _KEEP))
        self._compiled = self._made("CreateCompiledModel", self._environment, self._model, options)
        self._profiler = self._made("CompiledModelGetProfiler", self._compiled)

    def call_of(self, job: Job) -> Callable[[], list[Event]]:
        """Return a function that runs the job once. The interpreter tells how large the outputs are."""
        output_slots = first_run(self._interpreter, job)
        input_slots = self._interpreter.get_input_details()
        if job.signature:
            details = self._interpreter.get_signature_runner(job.signature.name).get_input_details()
            input_slots = [details[key] for key in job.signature.inputs]
        index = self._signature_of(job)
        inputs, outputs = self._buffers(index, "Input", input_slots), self._buffers(index, "Output", output_slots)
        for slot, array in zip(input_slots, job.inputs, strict=True):
            address, buffer, content = c_void_p(), inputs[slot["index"]], array.tobytes()
            self._call("LockTensorBuffer", buffer, byref(address), _FOR_WRITING)
            ctypes.memmove(address, content, len(content))
            self._call("UnlockTensorBuffer", buffer)
        given, taken = ((c_size_t(len(side)), (c_void_p * len(side))(*side.values())) for side in (inputs, outputs))

        def call() -> list[Event]:
            self._call("StartProfiler", self._profiler)
            self._call("RunCompiledModel", self._compiled, index, *given, *taken)
            return self._events(job.subgraph)

        return call

    def _signature_of(self, job: Job) -> c_size_t:
        """Return the index of the signature that runs the job's subgraph. A file without any has one of LiteRT's."""
        wanted = self._made("GetModelSubgraph", self._model, c_size_t(job.subgraph))
        for index in map(c_size_t, range(self._made("GetNumModelSignatures", self._model).value or 0)):
            signature = self._made("GetModelSignature", self._model, index)
            if self._made("GetSignatureSubgraph", signature).value == wanted.value:
                return index
        raise RuntimeError("no signature runs the first subgraph")

    def _buffers(self, index: c_size_t, side: str, slots: Sequence[dict[str, Any]]) -> dict[int, c_void_p]:
        """Return a buffer for each input or output by the index of its tensor, in the order of the signature."""
        signature, buffers = self._made("GetModelSignature", self._model, index), {}
        by_tensor = {slot["index"]: slot for slot in slots}
        for position in map(c_size_t, range(self._made(f"GetNumSignature{side}s", signature).value or 0)):
            tensor, kind = self._made(f"GetSignature{side}TensorByIndex", signature, position), _TensorType()
            slot = by_tensor[self._made("GetTensorIndex", tensor).value or 0]
            self._call("GetRankedTensorType", tensor, byref(kind))
            shape = slot["shape"].tolist()
            is_resized = kind.sizes[: len(shape)] != shape
            kind.rank, kind.sizes[: len(shape)] = len(shape), shape
            if side == "Input" and is_resized:
                resizing = (self._compiled, index, position, kind.sizes, c_size_t(len(shape)))
                self._call("CompiledModelResizeInputTensor", *resizing)
            size = c_size_t(max(math.prod(shape), 1) * np.dtype(slot["dtype"]).itemsize)
            buffer = self._made("CreateManagedTensorBuffer", self._environment, _HOST_MEMORY, byref(kind), size)
            buffers[slot["index"]] = buffer
        return buffers

    def _events(self, subgraph: int) -> list[Event]:
        """Return the last run's events in one subgraph. The time of an IF or a WHILE includes that of its bodies."""
        count = c_int()
        self._call("GetNumProfilerEvents", self._profiler, byref(count))
        events = (_RawEvent * count.value)()
        self._call("GetProfilerEvents", self._profiler, count, events)
        return [
            Event(raw.tag.decode(), raw.microseconds / 1e6, raw.operator if raw.type == _OPERATOR_EVENT else None)
            for raw in events
            if raw.type in (_OPERATOR_EVENT, _KERNEL_EVENT) and raw.subgraph == subgraph
        ]

    def _made(self, function: str, *arguments: Any) -> c_void_p:
        """Call a function whose last argument receives its result, which is a handle or a count."""
        result = c_void_p()
        self._call(function, *arguments, byref(result))
        return result

    def _call(self, function: str, *arguments: Any) -> None:
        if status := self._library[f"LiteRt{function}"](*arguments):
            raise RuntimeError(f"LiteRt{function} fails with status {status}")
