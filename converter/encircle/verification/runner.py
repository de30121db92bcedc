"""The script that runs a model in a process of its own: `runner.py RUNTIME MODEL INPUTS RESULTS`.

INPUTS holds a pickled list of arrays for each run. RESULTS gets a pickled array for each output of each run.
"""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Arrays = list[Any]
Loaded = Callable[[Arrays], Arrays]
CANNOT_LOAD = 3
CANNOT_RUN = 4
NOT_INSTALLED = 5


def _onnxruntime(path: str) -> Loaded:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its fusions round differently from the operators' definitions, and quantized ones may saturate.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [declared.name for declared in session.get_inputs()]
    return lambda inputs: list(session.run(None, dict(zip(names, inputs, strict=True))))


def _litert(path: str) -> Loaded:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=path)

    def run(inputs: Arrays) -> Arrays:
        slots = list(zip(interpreter.get_input_details(), inputs, strict=True))
        for slot, array in slots:
            if tuple(slot["shape"]) != array.shape:
                interpreter.resize_tensor_input(slot["index"], array.shape)
        interpreter.allocate_tensors()
        for slot, array in slots:
            interpreter.set_tensor(slot["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(slot["index"]) for slot in interpreter.get_output_details()]

    return run


def _onert(path: str) -> Loaded:
    import onert

    session = onert.infer.session(path)
    return lambda inputs: list(session.infer(inputs))


def _micro(path: str) -> Loaded:
    from ai_edge_litert.schema_py_generated import Model
    from tflite_micro.python.tflite_micro import runtime

    content = Path(path).read_bytes()
    # Far more than a microcontroller has: the values are in question here, and untouched pages cost nothing.
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=2**30)

    def run(inputs: Arrays) -> Arrays:
        for place, array in enumerate(inputs):
            interpreter.set_input(array, place)
        interpreter.invoke()
        count = Model.GetRootAs(content).Subgraphs(0).OutputsLength()
        return [interpreter.get_output(place) for place in range(count)]

    return run


def main(runtime: str, model: str, inputs: str, results: str) -> int:
    load = {"onnxruntime": _onnxruntime, "litert": _litert, "onert": _onert, "micro": _micro}[runtime]
    failure = CANNOT_LOAD
    try:
        run = load(model)
        failure = CANNOT_RUN
        with open(inputs, "rb") as given, open(results, "wb") as file:
            while given.peek(1):
                for output in run(pickle.load(given)):
                    pickle.dump(output, file, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # each runtime raises classes of its own
        print(" ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        return NOT_INSTALLED if isinstance(error, ImportError) else failure
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
