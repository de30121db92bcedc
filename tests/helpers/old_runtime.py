"""Runs files on tflite-runtime 2.14, which needs NumPy 1 and so has an environment of its own."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

PYTHON = Path(os.environ.get("ENCIRCLE_OLD_RUNTIME_PYTHON") or Path(sys.prefix, "tflite-2.14", "bin", "python"))


def run_old(path, *runs, xnnpack=True):
    """The outputs for each list of inputs. A RuntimeError has what the runtime said."""
    job = pickle.dumps((Path(path).read_bytes(), [list(inputs) for inputs in runs], xnnpack))
    done = subprocess.run([PYTHON, "-I", __file__], input=job, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode()[-500:])
    return pickle.loads(done.stdout)


def _serve(content, runs, xnnpack):
    from tflite_runtime.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    for inputs in runs:
        for place, slot in enumerate(interpreter.get_input_details()):
            if tuple(slot["shape"]) != inputs[place].shape:
                interpreter.resize_tensor_input(slot["index"], inputs[place].shape)
        interpreter.allocate_tensors()
        for place, slot in enumerate(interpreter.get_input_details()):
            interpreter.set_tensor(slot["index"], inputs[place].copy(order="C"))
        interpreter.invoke()
        yield [interpreter.get_tensor(slot["index"]) for slot in interpreter.get_output_details()]


if __name__ == "__main__":
    pickle.dump(list(_serve(*pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
