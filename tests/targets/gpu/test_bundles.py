"""A bundle on LiteRT-LM's GPU backend."""

import numpy as np
import onnx
import pytest

import encircle
from encircle.driver.bundles import verify_bundle
from encircle.options import Options
from encircle.runtimes.litert_lm import Continuation, Room, Writing
from encircle.runtimes.runner import RunError
from encircle.targets.loading import load_target
from example_decoder import TOKENS, example_decoder, write_example_decoder
from helpers.checks import refusal
from helpers.decoders import continued
from helpers.gpu import need_adapter

pytest.importorskip("litert_lm")
PROMPT = "This prompt takes three prefills of 16."


@pytest.fixture
def source(tmp_path, monkeypatch):
    need_adapter()
    monkeypatch.setenv("GALLIVM_PERF", "nopt")
    return write_example_decoder(tmp_path)


def bundle_of(source, **options):
    return encircle.convert(source, source.with_suffix(".litertlm"), context=64, chat_template="none", **options).output


def written_on_gpu(bundle):
    [result] = Writing(Room(64, [16]), len(TOKENS), Continuation(PROMPT, "", [])).execute(bundle, ())
    return result.text


def test_the_gpu_writes_onnxruntimes_text(source, capsys):
    bundle = bundle_of(source, target="gpu")
    assert not capsys.readouterr().out
    assert written_on_gpu(bundle) == continued(example_decoder(), PROMPT, 16)
    # With the usual names the text is wrong only now and then.
    assert not [each for each in encircle.inspect(bundle)["inputs"] if each["name"].startswith("kv")]
    assert "LiteRT-LM continues a text with the bundle" in encircle.verify(source, bundle).notes


@pytest.mark.parametrize("quantize", ["float16", "dynamic-int8", "int4"])
def test_small_weights_and_a_tied_table(quantize, source):
    model = example_decoder()
    table = np.random.default_rng(1).normal(0, 0.3, (512, 64)).astype(np.float32)  # A smaller one would stay float.
    for each in model.graph.initializer:
        if each.name in ("embedding", "head"):
            each.CopyFrom(onnx.numpy_helper.from_array(table.T if each.name == "head" else table, each.name))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = len(table)
    onnx.save(model, source)
    bundle = bundle_of(source, target="gpu", quantize=quantize)
    assert ("EMBEDDING_LOOKUP" in encircle.inspect(bundle)["operators"]) == (quantize != "float16")
    verdict = {"failure": None, "inconclusive": None, "quantized": True}
    notes = verify_bundle(bundle, source, Options(), load_target("gpu"), verdict)
    assert not verdict["failure"] and "GPU backend" in notes[0]


def test_the_gpu_declines_a_bundle_for_the_cpu(source):
    with pytest.raises(RunError, match="LiteRT-LM cannot load it"):
        written_on_gpu(bundle_of(source))


def test_an_operator_that_is_left_to_the_cpu_is_refused(source):
    (target := source.with_name("lacking.toml")).write_text("extends = 'gpu'\noperators.GATHER.types = []")
    assert "GPU backend must take every operator" in refusal(source, ".litertlm", context=8, target=target)
