"""Writes a template for LiteRT-LM from a probed layout, and keeps only what agrees with the source's template."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from encircle.frontend.chat.layout import STOP, Chat, Layout, Turn, Turns, template_of
from encircle.frontend.chat.probing import example_tools, marked, pairs_of, probe, thoughts_of, turns_in
from encircle.frontend.chat.rendering import Conversation, RenderError, Template
from encircle.frontend.decoder.tokenizer import SEAM, ChatTokens

_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def _chats(initials: str) -> list[list[str]]:
    return [[_ROLES[letter] for letter in chat] for chat in initials.split()]


_USUAL = _chats("u uau su suau uauau suauau uauauauau")
"""A template is refused unless it agrees on these."""
_RARE = _chats("s ua uu au sau ssu usu uasu uaau uat uatt uatau uatu")
"""Each of these adds turns, which are kept if they agree."""
_TEXTS = ("Hello", ' \n Two\n\nlines, "é" & <b>\'s {x} \\ \n ', "\nAnd\tso on.\u00a0", "1")
_SHOWN = 30
_MOST_WORDS, _LONGEST_WORD = 500, 40
_GIVEN = {"add_generation_prompt", "debug", "enable_thinking", "extra_context", "messages", "now", "tools"}
"""A layout handles these variables, or LiteRT-LM defines them whatever the app does."""
_THINKING: dict[str, dict[str, object]] = {
    "enable_thinking is not defined": {},
    "enable_thinking is defined and not enable_thinking": {"enable_thinking": False},
    "enable_thinking": {"enable_thinking": True},
}
_TOOLS: dict[str, dict[str, object]] = {"not tools": {}, "tools": {"tools": example_tools(["time", "tide", "wind"])}}


class Disagreement(NamedTuple):
    reason: str
    nearest: Chat | None = None
    """This one gives the source's tokens for every chat that is handed over whole."""


def chat_for(source: str, tokens: ChatTokens) -> Chat | Disagreement:
    """Return the chat that gives the prompts of the template `source` in LiteRT-LM, or say why there is none."""
    try:
        template = Template(source, tokens.special)
        template.text(marked(["user"]))
    except RenderError as error:
        return Disagreement(str(error))
    thoughts = thoughts_of(probe(template, {}), template.literals)
    turns = _agreeing_turns(template, {})
    if isinstance(turns, Disagreement):
        return turns
    layout = Layout(turns, thoughts=thoughts, settings=sorted(filter(str.isascii, template.variables - _GIVEN)))
    for condition, variables in _variants(template):
        found = _agreeing_turns(template, variables)
        layout.variants[condition] = {} if isinstance(found, Disagreement) else found
    layout.commands = _commands(template, Template(template_of(layout), {}))

    tables = [turns, *layout.variants.values()]
    openings = [turn.gap for table in tables for (before, _), turn in table.items() if before == "start"]
    start = tokens.start if all(gap.startswith(tokens.start) for gap in openings) else ""
    variants = {condition: _for_the_cache(each, tokens, start) for condition, each in layout.variants.items()}
    layout = replace(layout, turns=_for_the_cache(turns, tokens, start), variants=variants)
    chat = Chat(template_of(layout), bool(start), thoughts, _notes(layout.turns))
    difference = _lasting_difference(template, layout, tokens)
    return Disagreement(difference, chat) if difference else chat


def _variants(template: Template) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield each condition on the settings that LiteRT-LM passes and the template reads, with an example of them."""
    choices = [each for name, each in (("enable_thinking", _THINKING), ("tools", _TOOLS)) if name in template.variables]
    for conditions in itertools.product(*choices):
        settings = (choice[condition] for choice, condition in zip(choices, conditions, strict=True))
        if variables := {name: value for each in settings for name, value in each.items()}:
            yield " and ".join(conditions), variables


def _agreeing_turns(source: Template, variables: Mapping[str, object]) -> Turns | Disagreement:
    """Probe the turns of all chats, and hold the template that they make against the source on other texts."""
    render, turns = probe(source, variables), Turns()
    added = []
    for roles in _USUAL + _RARE:
        new = {pair: turn for pair, turn in turns_in(render, roles).items() if pair not in turns}
        turns |= new
        added.append(new)
    written = Template(template_of(Layout(turns)), {})
    for roles, new in zip(_USUAL + _RARE, added, strict=True):
        if not (difference := _difference(source, written, roles, variables)):
            continue
        if roles in _USUAL:
            return Disagreement(f"after the messages {', '.join(roles)}, {difference}")
        usual = {pair for each in _USUAL for pair in pairs_of(each)}
        for pair in new or set(pairs_of(roles)) - usual:
            turns.pop(pair, None)
    return turns


def _difference(source: Template, written: Template, roles: Sequence[str], variables: Mapping[str, object]) -> str:
    """Say how the two templates differ on chats with these roles, or return "" if they do not."""
    for shift in range(len(_TEXTS)):
        chat = [(role, _TEXTS[(shift + index) % len(_TEXTS)]) for index, role in enumerate(roles)]
        want, got = source.text_or_none(chat, **variables), written.text_or_none(chat, **variables)
        if want is None or got is None:
            if want != got:
                return "whether it fails depends on more than the roles"
        elif want != got:
            same = _common_length(want, got)
            return (
                f"it writes {want[same:][:_SHOWN]!r} where a fixed text between messages gives {got[same:][:_SHOWN]!r}"
            )
    return ""


def _common_length(one: str, other: str) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def _commands(source: Template, written: Template) -> dict[str, list[str]]:
    """Return the strings of the source that change its prompt if a message holds them, such as "/no_think"."""
    words = [word for word in source.literals if 0 < len(word) <= _LONGEST_WORD][:_MOST_WORDS]

    def differ(chat: Conversation) -> bool:
        return written.text_or_none(chat) not in (None, source.text_or_none(chat))

    return {
        "system": [word for word in words if differ([("system", f"A {word} b"), ("user", "c")])],
        "user": [word for word in words if differ([("user", f"A {word} b")])],
    }


def _for_the_cache(turns: Turns, tokens: ChatTokens, start: str) -> Turns:
    """Return the turns without the start token that LiteRT-LM adds, and with the place where an answer stops."""
    after_answer = turns.get(("assistant", "user"), Turn("")).gap
    stop = _up_to_stop(after_answer, tokens)
    result = {STOP: Turn(stop)}
    for (before, role), turn in turns.items():
        gap = turn.gap
        if before == "start" and start:
            gap = _after_a_token(gap.removeprefix(start), tokens)
        elif before == "assistant" and gap.startswith(stop):
            gap = stop + _after_a_token(gap.removeprefix(stop), tokens)
        result[before, role] = turn._replace(gap=gap)
    return result


def _up_to_stop(gap: str, tokens: ChatTokens) -> str:
    """Return `gap` up to the end of its first stop token, with any spaces that this token takes in."""
    found = [(gap.index(stop), -len(stop), stop) for stop in tokens.stops if stop and stop in gap]
    if not found:
        return ""
    position, _, stop = min(found)
    rest = gap[position + len(stop) :]
    return gap[: len(gap) - len(rest.lstrip() if stop in tokens.taking_spaces else rest)]


def _after_a_token(text: str, tokens: ChatTokens) -> str:
    """Return a text that LiteRT-LM tokenizes by itself, in a form that is not taken for the start of all text."""
    return SEAM + text if tokens.spaces_first_word and not text.startswith(tokens.added) else text


def _lasting_difference(source: Template, layout: Layout, tokens: ChatTokens) -> str:
    """Say what stays in the cache of a running chat, but is gone when the source renders the next turn."""
    turns, thoughts = layout.turns, layout.thoughts
    if ("assistant", "user") not in turns:
        return ""
    prompt, in_history = turns["user", "end"].gap, turns["user", "assistant"].gap
    is_read_again = thoughts and prompt.rfind(thoughts.start) > prompt.rfind(thoughts.end)
    if not (in_history.startswith(prompt) or is_read_again):
        kept = prompt[_common_length(prompt, in_history) :]
        return f"it drops {kept[:_SHOWN]!r} before earlier answers, which a running chat keeps"
    finished = marked(["user", "assistant"])
    ending = (source.text_or_none(finished, add_generation_prompt=False) or "").partition(finished[1][1])[2]
    stop = next((stop for stop in tokens.stops if stop and ending.startswith(stop)), None)
    if stop and not turns[STOP].gap:
        return f"it drops {stop[:_SHOWN]!r} after earlier answers, which a running chat keeps"
    return ""


def _notes(turns: Turns) -> list[str]:
    if ("assistant", "user") not in turns:
        return ["the chat template takes no second message"]
    if not turns[STOP].gap:
        return ["the chat template ends an answer with no stop token: check eos_token_id in generation_config.json"]
    return []
