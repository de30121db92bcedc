"""Chat templates give Jinja2's prompts on the real LiteRT-LM, or are refused."""

import json

import pytest

import encircle
from encircle.frontend.chat.agreement import chat_for
from encircle.frontend.chat.probing import example_tools
from encircle.frontend.chat.rendering import Template
from encircle.frontend.decoder.tokenizer import read_tokenizer
from example_decoder import TOKENS, example_decoder, write_example_decoder
from helpers.checks import refusal
from helpers.decoders import continued, engine_for, greedy

litert_lm = pytest.importorskip("litert_lm")
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "_"}
CHAT = [
    ("user", " Hi\n"),
    ("assistant", '<t>Hm</t>\n"Yes" '),
    ("user", "é {{ x }}"),
    ("assistant", "No"),
    ("user", "So"),
]


def template(message="{{ m.content }}", before="", prompt="assistant:", otherwise=""):
    turns = "{% for m in messages %}{{ m.role }}:" + message + "</s>~{% endfor %}"
    return before + turns + "{% if add_generation_prompt %}" + prompt + "{% else %}" + otherwise + "{% endif %}"


THINKING = template(
    "{{ m.content.split('</t>')[-1].lstrip('\\n') if m.role == 'assistant' and '</t>' in m.content else m.content }}",
    prompt="assistant:{{ '<t></t>' if enable_thinking is false else '<t>' }}",
)
WITH_TOOLS = template(before="{% if tools is not none %}{% for t in tools %}{{ t | tojson }};{% endfor %}{% endif %}")
NUMBERED = template("{{ loop.index }}{{ m.content }}")
IDIOMS = {
    "none": WITH_TOOLS,
    "methods": template("{{ '-'.join([m.role.title(), m.get('content').strip()]) }}{{ pad_token }}"),
    "tags": template("{% generation %}{{ m.content }}{% endgeneration %}{% if false %}{% break %}{% endif %}"),
    "end of a finished chat": template(otherwise="{{ eos_token }}"),
    "default system message": template(before="{% if messages[0].role != 'system' %}system:Help</s>{% endif %}"),
    "parts": template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "date": template(before="{{ strftime_now('%Y') }}"),
    "code in a text": template(before="{{ 'a.strip() b.split(c)[0] {' ~ '% generation %} \"\\\\ $turns' }}"),
    "thoughts": THINKING,
    "system message in the user's": (
        "{% set system = messages[0].role == 'system' %}{% for m in messages[1 if system else 0:] %}"
        "{% set text = (messages[0].content ~ '|' if system and loop.first else '') ~ m.content %}"
        "{{ bos_token ~ '[' ~ text | trim ~ ']' if m.role == 'user' else text ~ eos_token }}{% endfor %}"
    ),
}


def decoder_with(folder, chat_template, tokenizer=(), **config):
    source = write_example_decoder(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL | {"chat_template": chat_template} | config))
    (folder / "tokenizer.json").write_text(
        json.dumps(json.loads((folder / "tokenizer.json").read_text()) | dict(tokenizer))
    )
    return source


def bundled(source, **options):
    return engine_for(encircle.convert(source, source.with_suffix(".litertlm"), context=128, **options).output)


@pytest.fixture(scope="module")
def prompt_of(tmp_path_factory):
    """Renders a chat on one engine, with the template that a bundle would get. A failure gives ""."""
    source = decoder_with(tmp_path_factory.mktemp("decoder"), None)
    tokens = read_tokenizer(None, source).chat

    def render(chat_template, messages, **settings):
        history = [{"role": role, "content": text} for role, text in messages[:-1]]
        written = chat_for(chat_template, tokens).template
        with engine.create_conversation(messages=history, chat_template=written, **settings) as chat:
            return chat.render_message_to_string({"role": messages[-1][0], "content": messages[-1][1]})

    with bundled(source) as engine:
        yield render


@pytest.mark.parametrize("idiom", IDIOMS)
def test_litert_lm_renders_what_jinja2_does(idiom, prompt_of):
    for messages in (CHAT, [("system", " Be brief "), *CHAT[:3]]):
        assert prompt_of(IDIOMS[idiom], messages) == Template(IDIOMS[idiom], SPECIAL).text(messages)


def test_the_apps_settings_reach_the_prompt(prompt_of):
    class Tool(litert_lm.Tool):
        def get_tool_description(self):
            return example_tools(["moon"])[0]

        def execute(self, arguments): ...

    messages = [*CHAT[:2], ("tool", "full")]
    want = Template(WITH_TOOLS, SPECIAL).text(messages, tools=example_tools(["moon", "moon"]))
    assert prompt_of(WITH_TOOLS, messages, tools=[Tool(), Tool()]) == want
    quick = litert_lm.ThinkingConfig(enable_thinking=False)
    assert prompt_of(THINKING, CHAT[:1], thinking_config=quick).endswith("assistant:<t></t>")


@pytest.mark.parametrize(
    ("before", "messages", "settings"),
    [
        ("{{ raise_exception('no') if messages[0].role == 'system' else '' }}", [("system", "a"), ("user", "b")], {}),
        ("{{ 'quick' if '/quick' in messages[0].content else '' }}", [("user", "be /quick")], {}),
        ("{{ effort }}", [("user", "b")], {"extra_context": {"effort": "low"}}),
    ],
)
def test_what_the_written_template_lacks_fails_in_the_app(before, messages, settings, prompt_of):
    assert prompt_of(template(before=before), [("user", "b")]) == "user:b</s>~assistant:"
    assert prompt_of(template(before=before), messages, **settings) == ""


def test_the_text_behind_the_stop_token_reaches_the_model(tmp_path):
    whole = continued(example_decoder(), "user:Hi~assistant:", 8)
    answer, stop, _ = whole.partition(next(letter for letter in whole if letter != whole[0]))
    text = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token if m.role == 'assistant' }}~{% endfor %}"
    with (
        bundled(decoder_with(tmp_path, text + "assistant:", eos_token=stop), verify=True) as engine,
        engine.create_conversation(sampler_config=greedy(), max_output_tokens=8) as chat,
    ):
        assert str(chat.send_message("Hi")) == answer
        prompt = f"user:Hi~assistant:{answer}{stop}~user:More~assistant:"
        assert str(chat.send_message("More", max_output_tokens=1)) == continued(example_decoder(), prompt, 1).strip(
            stop
        )
        assert chat.token_count == len(prompt) + 1


def test_thoughts_leave_the_cache(tmp_path):
    with bundled(decoder_with(tmp_path, THINKING)) as engine, engine.create_conversation(max_output_tokens=4) as chat:
        assert chat.send_message("Hi").channels["thought"]
        chat.send_message("More")
        assert chat.token_count == len(engine.tokenize("user:Hi</s>~assistant:</s>~user:More</s>~assistant:<t>")) + 4


@pytest.mark.parametrize(
    ("text", "start"),
    [
        (template("{{ bos_token ~ m.content }}", "{{ bos_token }}"), TOKENS.index("<s>")),
        (template(before="<s>"), TOKENS.index("<s>")),
        (template(), None),
    ],
    ids=["in each turn", "spelled out", "missing"],
)
def test_litert_lm_adds_the_start_token_only_if_the_template_opens_with_it(text, start, tmp_path):
    with bundled(decoder_with(tmp_path, text, add_bos_token=True)) as engine, engine.create_conversation() as chat:
        assert engine.bos_token_id == start
        prompt = "<s>" * bool(start) + chat.render_message_to_string("Hi")
    assert prompt == Template(text, SPECIAL).text([("user", "Hi")])


def test_only_the_first_word_of_all_gets_a_space(tmp_path):
    splitter = {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first", "split": False}
    source = decoder_with(tmp_path, template(before="<s>"), {"pre_tokenizer": splitter}, add_bos_token=True)
    with bundled(source, verify=True) as engine, engine.create_conversation(max_output_tokens=1) as chat:
        assert engine.detokenize(engine.tokenize("Hi")) == "_Hi"
        chat.send_message("Hi")
        assert engine.tokenize(chat.render_message_to_string("More"))[0] == TOKENS.index("~")


def test_truncation_and_padding_are_off(tmp_path):
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 32}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": " "}
    with bundled(decoder_with(tmp_path, None, {"truncation": cut, "padding": pad})) as engine:
        assert len(engine.tokenize("ten tokens")) == 10


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NUMBERED, "where a fixed text between messages gives"),
        (template(prompt="assistant:<t></t>"), "drops '<t></t>' before earlier answers"),
        ("{% for %}", "cannot parse"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 'a' * 2**21 }}", "limit of 1,048,576 characters"),
        ("{{ messages[0].role * 2**31 }}", "limit of 512 MiB"),
        ("{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}", "limit of 1 seconds"),
    ],
)
def test_a_refusal_names_the_template_and_the_flag(text, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("encircle.runtimes.template_sandbox.MOST_SECONDS", 1)
    message = refusal(decoder_with(tmp_path, text), ".litertlm", context=8)
    assert cause in message and "tokenizer_config.json" in message and "--chat-template none" in message


def test_the_users_own_template_or_none(tmp_path):
    source, own = decoder_with(tmp_path, "{% for %}"), tmp_path / "own.jinja"
    output = encircle.convert(source, tmp_path / "plain.litertlm", context=8, chat_template="none").output
    assert encircle.inspect(output)["bundle"]["chat_template"] is None
    own.write_text(NUMBERED)
    with bundled(source, chat_template=own) as engine, engine.create_conversation() as chat:
        assert chat.render_message_to_string("Hi") == "user:1Hi</s>~assistant:"
    with pytest.raises(encircle.ConversionError, match="after the messages user, assistant, user, LiteRT-LM reads"):
        encircle.verify(source, source.with_suffix(".litertlm"), chat_template=own)  # It loses the "~".
    assert "there is no" in refusal(source, ".litertlm", context=8, chat_template=tmp_path / "missing")
    assert "ends in .litertlm" in refusal(source, ".tflite", chat_template="none")
