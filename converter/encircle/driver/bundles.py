"""Writes a decoder as a bundle for LiteRT-LM, with its tokenizer and its chat, and has the bundle judged there."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from encircle.backends.litertlm import Contents, check_bundle, check_delegation, describe_bundle, write_bundle
from encircle.driver.entries import Entry
from encircle.driver.flatbuffer_writer import Draft, FlatbufferWriter
from encircle.driver.run import Run
from encircle.errors import Caution, OptionError, StageError, UnsupportedError
from encircle.fidelity.bar import bar_for
from encircle.files import draft_of
from encircle.frontend.chat.layout import Chat, as_it_is
from encircle.frontend.decoder.tokenizer import Tokenizer, read_tokenizer
from encircle.options import Options
from encircle.report.facts import Facts
from encircle.runtimes.litert_lm import Room
from encircle.runtimes.runner import RunError
from encircle.runtimes.template_sandbox import TemplateSandbox
from encircle.targets.spec.target import Target

_OWN_TEMPLATE = "give your own with --chat-template FILE, or --chat-template none for a bundle that continues a text"
_FLOAT_SQNR = 40.0
"""Both backends compute a float model in float32, so its probabilities differ by far less than a hundredth."""


@contextmanager
def open_bundle(run: Run, entries: Sequence[Entry], target: Target) -> Iterator[Callable[[], Draft]]:
    decode, options = entries[0], run.options
    assert decode.graph is not None and options.context is not None
    tokenizer = _tokenizer(options, decode.model.path)
    check_bundle(decode.graph, target, tokenizer, options.context)
    with run.stage("read"):
        chat = _chat(tokenizer, is_users_own=options.chat_template is not None)
    for note in chat.notes:
        run.note(note)
    if tokenizer.start is not None and not chat.has_start:
        run.note("LiteRT-LM adds no start token, as a chat would get one too many: begin a plain text with it yourself")
    contents = Contents(tokenizer, chat, options.context, is_for_gpu=target.runtime == "gpu")
    writer = FlatbufferWriter(run, entries, target)
    with draft_of(run.output) as path:

        def write() -> Draft:
            if contents.is_for_gpu:
                check_delegation([entry.graph for entry in entries if entry.graph], target)
            draft = writer.write(run.scratch / "model.tflite")
            with run.stage("write"):
                write_bundle(path, draft.path, contents, run.scratch)
            return draft._replace(path=path)

        yield write


def _tokenizer(options: Options, model: Path | None) -> Tokenizer:
    return read_tokenizer(None if options.tokenizer is None else Path(options.tokenizer), model, options.chat_template)


def _chat(tokenizer: Tokenizer, *, is_users_own: bool) -> Chat:
    source, tokens = tokenizer.template, tokenizer.chat
    if not source:
        return Chat(None, has_start=True, notes=["there is no chat template, so the bundle is for continuing a text"])
    _need_jinja()
    from encircle.frontend.chat.agreement import chat_for

    subject = f"the chat template in {tokenizer.template_path}"
    try:
        found = TemplateSandbox(partial(chat_for, source, tokens)).result()
    except RunError as error:
        raise UnsupportedError(f"{subject} cannot be rendered: {error}", hint=_OWN_TEMPLATE) from error
    if isinstance(found, Chat):
        return found
    if not is_users_own:
        hints = [f"accept that with --chat-template {tokenizer.template_path}"] if found.nearest else []
        reason = f"{subject} has no form for LiteRT-LM: {found.reason}"
        raise UnsupportedError(reason, hint=", or ".join([*hints, _OWN_TEMPLATE]))
    if found.nearest:
        return found.nearest._replace(notes=[Caution(f"{subject} is not quite followed: {found.reason}")])
    note = f"{subject} is taken as it is, so only --verify shows what LiteRT-LM makes of it: {found.reason}"
    return Chat(as_it_is(source, tokens.special), has_start=False, notes=[note])


def _need_jinja() -> None:
    if not importlib.util.find_spec("jinja2"):
        raise StageError("a chat template needs Jinja2: pip install 'path/to/encircle[language]'")


def verify_bundle(path: Path, model: Path | None, options: Options, target: Target | None, verdict: Facts) -> list[str]:
    """Try a bundle on LiteRT-LM if its model has passed. Enter a failure into `verdict`, and return the notes."""
    from encircle.verification.bundles import Bundle, judge_bundle

    described = describe_bundle(path)
    steps = {each["name"]: each for each in described["signatures"]}
    prefills = [step["inputs"][0]["shape"][-1] for name, step in steps.items() if name.startswith("prefill")]
    context = described["bundle"]["context"]
    if verdict["failure"] or not (prefills and context and "decode" in steps):
        return []
    bundle = Bundle(path, Room(context, prefills), steps["decode"]["outputs"][0]["shape"][-1])
    tokenizer, notes = None, []
    if described["bundle"]["chat_template"]:
        _need_jinja()
        try:
            tokenizer = _tokenizer(options, model)
        except OptionError as error:
            if options.tokenizer or options.chat_template:
                raise
            notes.append(Caution(f"the chat is not judged: {error}"))
    has_gpu = target is not None and target.runtime == "gpu" and not verdict["inconclusive"]
    gpu_sqnr = bar_for(options.min_decibels) if verdict["quantized"] else _FLOAT_SQNR
    found = judge_bundle(bundle, tokenizer, gpu_sqnr if has_gpu else None)
    if found.failure:
        verdict.update(passed=False, failure=found.failure, inconclusive=None)
    return notes + found.notes
