"""--context hands recurrent and convolution states from step to step."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

import encircle
from example_decoder import TOKENS, WIDTH, decoder_text, example_decoder, write_example_decoder
from helpers.checks import assert_same, refusal

TEXT = np.random.default_rng(1).integers(0, len(TOKENS), 24)
MAMBA_LAYER = """
    columns_# = Transpose <perm = [0,2,1]> (IN)
    window_# = Concat <axis = 2> (past_conv_#, columns_#)
    present_conv_# = Slice(window_#, last_two, the_end, axis_2)
    mixed_in_time_# = Conv <group = 64> (window_#, filters)
    steps_# = Transpose <perm = [2,0,1]> (mixed_in_time_#)
    present_ssm_#, scanned_# = Scan (past_ssm_#, steps_#) <num_scan_inputs = 1, scan_output_axes = [1], body =
        step (h, u) => (next_h, y) { gate = Sigmoid(u)  kept = Mul(h, gate)  next_h = Add(kept, u)  y = Tanh(next_h) }>
    OUT = Add(IN, scanned_#)
"""
LAYERS = "".join(
    MAMBA_LAYER.replace("#", str(number)).replace("IN", x).replace("OUT", y)
    for number, (x, y) in enumerate([("embedded", "between"), ("between", "x_0")])
)
STATES = {f"{kind}_{number}": shape for number in (0, 1) for kind, shape in (("conv", "64,2"), ("ssm", "64"))}


def declared(prefix, order=1):
    return "".join(f", float[batch,{shape}] {prefix}_{name}" for name, shape in list(STATES.items())[::order])


def mamba_text(*, has_attention):
    if has_attention:
        text = decoder_text(window=7).replace("x_0 = Identity(embedded)", LAYERS)
    else:
        text = f"""<ir_version: 10, opset_import: ["": 21]>
            mamba (int64[batch,count] input_ids) => (float[batch,count,{len(TOKENS)}] logits) <int64[1] axis_2 = {{2}}>
            {{ embedded = Gather(embedding, input_ids) {LAYERS} logits = MatMul(x_0, head) }}"""
    text = text.replace("] input_ids", "] input_ids" + declared("past"))
    text = text.replace("] logits", "] logits" + declared("present", -1))
    filters = ",".join(map(str, np.random.default_rng(0).normal(size=WIDTH * 3)))
    constants = f"int64[1] last_two = {{-2}}, int64[1] the_end = {{99999}}, float[64,1,3] filters = {{{filters}}}"
    return text.replace("int64[1] axis_2 =", f"{constants}, int64[1] axis_2 =")


def mamba(*pairs, has_attention=False):
    text = mamba_text(has_attention=has_attention)
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return example_decoder(text)


def logits_in_one_run(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {"input_ids": TEXT[None], "position_ids": np.arange(24)[None], "attention_mask": np.ones((1, 24), "i8")}
    for each in session.get_inputs():
        shape = [{"batch": 1, "past": 0}.get(size, size) for size in each.shape]
        feeds[each.name] = feeds[each.name] if each.name in feeds else np.zeros(shape, "f4")
    return session.run(["logits"], {each.name: feeds[each.name] for each in session.get_inputs()})[0][0]


def logits_by_steps(path, prefill):
    interpreter, held, rows = Interpreter(str(path)), {}, []
    for places in np.split(np.arange(24, dtype=np.int32), range(prefill, 24)):
        run = interpreter.get_signature_runner("decode" if len(places) == 1 else f"prefill_{prefill}")
        mask = np.where(np.arange(24) > places[:, None], -np.inf, 0).astype("f4")[None, None]
        held |= {"tokens": np.int32(TEXT[None, places]), "input_pos": places, "mask": mask}
        held = run(**{name: held.get(name, np.zeros(x["shape"], "f4")) for name, x in run.get_input_details().items()})
        rows += [held["logits"][0, 0]] if len(places) == 1 else []
    return np.stack(rows)


@pytest.mark.parametrize("has_attention", [True, False])
def test_states_are_handed_on(has_attention, tmp_path):
    model = mamba(has_attention=has_attention)
    report = encircle.convert(model, tmp_path / "m.tflite", context=24, verify=True)
    assert_same([logits_by_steps(report.output, 16)], [logits_in_one_run(model)[16:]], 1e-4)
    assert "state_1 is 'past_ssm_0' and 'present_ssm_0'" in report.summary()
    inputs = [each["name"] for each in report.to_dict()["result"]["inputs"]]
    assert ("mask" in inputs) == ("input_pos" in inputs) == has_attention


def test_states_whose_names_say_nothing_are_paired_by_their_layers(tmp_path):
    model = mamba(("present_conv_0", "d"), ("present_conv_1", "c"), ("present_ssm_0", "b"), ("present_ssm_1", "a"))
    path = encircle.convert(model, tmp_path / "m.tflite", context=24).output
    assert_same([logits_by_steps(path, 16)], [logits_in_one_run(model)[16:]], 1e-4)


def test_states_that_cannot_be_told_apart_are_refused():
    crossed = (
        ("(past_ssm_0, steps_0)", "(both, steps_0)"),
        ("steps_0 =", "both = Add(past_ssm_0, past_ssm_1) steps_0 ="),
    )
    model = mamba(*crossed, ("present_ssm_0", "b"), ("present_ssm_1", "a"))
    assert "cannot tell whether 'a' or 'b' is fed back to 'past_ssm_0'" in refusal(model, context=24)


def test_a_state_that_no_output_gives_back_is_refused_without_advice_to_fix_it():
    message = refusal(mamba((", float[batch,64] present_ssm_1", "")), context=24)
    assert "input 'past_ssm_1' is none of" in message
    assert "--constant" not in message


def test_a_source_for_one_token_gets_no_prefill(tmp_path):
    model = mamba(("[batch,count] input_ids", "[batch,1] input_ids"))
    report = encircle.convert(model, tmp_path / "m.tflite", context=24, verify=True)
    assert [each["name"] for each in report.to_dict()["signatures"]] == ["decode"]
    assert_same([logits_by_steps(report.output, 1)], [logits_in_one_run(mamba())], 1e-4)


def test_small_weights_are_fitted_through_the_states(tmp_path):
    report = encircle.convert(mamba(), tmp_path / "m.tflite", context=24, quantize="dynamic-int8", verify=True)
    assert "the decoder's own text" in report.summary()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (mamba_text(has_attention=True), "would change the state 'past_conv_0'"),
        (decoder_text().replace("[batch,count] input_ids", "[batch,1] input_ids"), "needs a prefill"),
    ],
    ids=["state", "one token"],
)
def test_what_litert_lm_cannot_run_is_refused_for_a_bundle(text, cause, tmp_path):
    source = write_example_decoder(tmp_path / "source", text)
    with pytest.raises(encircle.ConversionError, match=cause):
        encircle.convert(source, tmp_path / "m.litertlm", context=24)
    assert encircle.convert(onnx.load(source), tmp_path / "m.tflite", context=24).output.exists()
