"""The options that change the source before it is lowered, and the refusals that suggest them."""

import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from encircle.driver.onnx_commands import annotate
from encircle.driver.run import Run
from encircle.errors import OptionError, UnsupportedError
from encircle.frontend.lowering.lower import lower
from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.editing import keep
from encircle.frontend.onnx.fixed_inputs import flags_that_fix
from encircle.frontend.onnx.functions import Definition
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import is_op, real_inputs
from encircle.options import Options
from encircle.targets.spec.reading import Kernel, Tensors
from encircle.targets.spec.target import Target

_ADVICE = " with --input-shape"
"""How every refusal ends that fixed sizes would mend."""


def prepared(model: Model, options: Options) -> Model:
    keywords = ("input_shapes", "sizes", "constants", "inputs", "outputs")
    given = {keyword: getattr(options, keyword) for keyword in keywords}
    return prepare(
        model, definitions=_definitions(options), keep_custom=options.keep_custom or (), annotate=annotate, **given
    )


def _definitions(options: Options) -> list[Definition]:
    given = options.definitions or ()
    return [given] if isinstance(given, str) or not isinstance(given, Collection) else list(given)


def without_placeholders(run: Run, model: Model, target: Target) -> Model:
    """A branch of a merged decoder gives empty constants for what it does not compute, and devices fail on those."""
    if target.tensors.open_sizes and "empty_tensors" not in target.workarounds:
        return model
    with suggesting_flags(model):
        graph = lower(model, run.options.unrolled)
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    empty = [name for name, value in outputs.items() if value.constant and value.size == 0]
    if not 0 < len(empty) < len(outputs):
        return model
    run.note(f"with --constant these outputs are always empty, so they are left out: {', '.join(empty)}")
    model = model.edit()
    keep(model.proto.graph.output, lambda value: value.name not in empty)
    return model


def with_custom_operators(target: Target, options: Options, output: Path) -> Target:
    """A delegate leaves them to the CPU. No step that runs the model or passes through TensorFlow can have them."""
    if options.verify or options.calibration is not None:
        flag = "--verify" if options.verify else "--calibration"
        raise OptionError(f"{flag} cannot run a model with --keep-custom, as only your app has the kernel")
    if options.route != "direct" or output.suffix == ".savedmodel":
        raise OptionError("--keep-custom needs the direct route, and an output that is no .savedmodel")
    host = replace(target.host, operators={**target.host.operators, "CUSTOM": Kernel(Tensors().types)})
    return replace(target, fallback=host) if target.fallback else host


@contextmanager
def suggesting_flags(model: Model) -> Iterator[None]:
    """Spell out the advice to fix sizes in the fewest flags, and name an input that only picks a branch."""
    try:
        yield
    except UnsupportedError as error:
        graph, message = model.proto.graph, str(error.args[0])
        start, advice, _ = message.partition(_ADVICE)
        if advice and "fix " in start and (flags := flags_that_fix(graph)):
            message = f"{start} with {flags}"
        inputs = {value.name for value in real_inputs(graph)}
        switches = [name for node in graph.node if is_op(node, "If") for name in node.input if name in inputs]
        if switches and (advice or message.startswith("If node")):
            message += f"; --constant {shlex.quote(switches[0])}=true (or false) keeps one branch"
        error.args = (message,)
        raise
