"""Describes a chat as the text between its messages, and writes that as a template which LiteRT-LM renders rightly.

LiteRT-LM only appends to its cache. For each message it renders the chat with and without it, and reads the difference.
So the text before a message may depend only on its role and on the role before, and the chat without the new message
must end with the stop token, which is the last that the model has written.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SPACES = "".join(letter for letter in map(chr, range(0x3001)) if letter.isspace())
"""Python strips these, which are a few more than Rust does."""
DATE, TOOLS = "\ufdd1", "\ufdd2"
"""In a gap, a pair of these noncharacters holds the format of today's date, or the text between two tools."""
STOP = ("assistant", "stop")
"""The gap under this key is the start of the gap after an answer, which the model writes itself."""


class Trim(NamedTuple):
    """Holds the characters that are stripped from each end of a message."""

    left: str = ""
    right: str = ""

    def of(self, text: str) -> str:
        return text.lstrip(self.left).rstrip(self.right)


class Turn(NamedTuple):
    """Says how a message is written. Without a `trim`, its text is left out."""

    gap: str
    trim: Trim | None = None


Turns = dict[tuple[str, str], Turn]
"""It maps the roles of two neighbouring messages to the turn of the second. "start" and "end" count as roles."""


class Thoughts(NamedTuple):
    """Holds the tags around the reasoning that earlier answers lose, and the trim of what is left."""

    start: str
    end: str
    trim: Trim


@dataclass
class Layout:
    turns: Turns
    variants: dict[str, Turns] = field(default_factory=dict)
    """These take the place of `turns` under a condition on the app's settings."""
    thoughts: Thoughts | None = None
    commands: dict[str, list[str]] = field(default_factory=dict)
    """For each role, the source acts on these words in a message, which a layout cannot do."""
    settings: Sequence[str] = ()
    """The source reads these variables, which a layout does not."""


class Chat(NamedTuple):
    """Holds what a bundle says about chats. With `has_start`, LiteRT-LM puts the start token before every text."""

    template: str | None
    has_start: bool
    thoughts: Thoughts | None = None
    notes: Sequence[str] = ()


_NO_SETTING = """\
{%- if $name is defined and $name != none %}{{ raise_exception("this chat template takes no $name") }}{% endif %}"""
_HEAD = """\
{%- set spaces = $spaces %}
{%- set commands = $commands %}
{%- set turns = $turns %}
"""
_MESSAGES = """\
{%- set chat = namespace(role="start", text="") %}
{%- for message in messages %}
  {%- set turn = turns[chat.role ~ "_" ~ message.role] %}
  {%- if not turn or message.tool_calls %}
    {{- raise_exception("this chat template has no such " ~ message.role ~ " message after " ~ chat.role) }}
  {%- endif %}
  {%- set chat.role = message.role %}
  {%- set chat.text = message.content if message.content is string else "" %}
  {%- for part in ([] if message.content is string else message.content or []) %}
    {%- set chat.text = chat.text ~ (part.text if part.type == "text" else raise_exception("only text is taken")) %}
  {%- endfor %}
  {%- for word in commands[message.role] or [] %}
    {%- if word in chat.text %}{{ raise_exception("this chat template cannot act on " ~ word) }}{% endif %}
  {%- endfor %}
$thoughts
  {{- turn.gap }}
  {%- if turn.left is defined %}{{ chat.text.lstrip(turn.left).rstrip(turn.right) }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- (turns[chat.role ~ "_end"] or raise_exception("this chat template has no answer after " ~ chat.role)).gap }}
{%- elif chat.role == "assistant" %}
  {{- turns.assistant_stop.gap }}
{%- endif %}"""
_WITHOUT_THOUGHTS = """\
  {%- if message.role == "assistant" and (message.channels or $end in chat.text) %}
    {%- set chat.text = chat.text.split($end)[-1] %}
    {%- set chat.text = chat.text.lstrip($left).rstrip($right) %}
  {%- endif %}"""
_PLAIN_MESSAGES = (
    "{%- set plain = namespace(messages=[]) %}{%- for each in messages %}"
    "{%- set text = each.content if each.content is string else (each.content or []) | map(attribute='text') | join %}"
    "{%- set plain.messages = plain.messages + [dict(each, content=text)] %}"
    "{%- endfor %}{%- set messages = plain.messages %}"
)
"""LiteRT-LM gives a message's content as a list of parts, where a text model's template expects a string."""
_EDITED = re.compile(r"\.(?=\w+\()|(?<=\))\[|\{(?=%)")
"""LiteRT-LM edits method calls and tags in a template's text, even inside its strings."""


def template_of(layout: Layout) -> str:
    """Return a template that Jinja2 and LiteRT-LM render alike. It fails on whatever the layout lacks."""
    commands = _mapping({role: f"[{', '.join(map(_string, words))}]" for role, words in layout.commands.items()})
    lines = [_filled(_NO_SETTING, name=name) for name in layout.settings]
    lines.append(_filled(_HEAD, spaces=json.dumps(SPACES), commands=commands, turns=_table(layout.turns)))
    for condition, turns in layout.variants.items():
        changes = {key: turns.get(key) for key in layout.turns | turns if turns.get(key) != layout.turns.get(key)}
        if changes:
            keywords = ", ".join(f"{'_'.join(key)}={_turn(turn)}" for key, turn in changes.items())
            lines.append(f"{{%- if {condition} %}}{{% set turns = dict(turns, {keywords}) %}}{{% endif %}}")
    thoughts = ""
    if layout.thoughts:
        left, right = map(_stripped, layout.thoughts.trim)
        thoughts = _filled(_WITHOUT_THOUGHTS, end=_string(layout.thoughts.end), left=left, right=right)
    return "\n".join([*lines, _filled(_MESSAGES, thoughts=thoughts)])


def as_it_is(source: str, special_tokens: Mapping[str, str]) -> str:
    """Return a template after code that gives it what transformers would: special tokens, and messages as strings."""
    lines = (f"{{%- set {name} = {_string(text)} %}}" for name, text in special_tokens.items())
    return "".join(lines) + _PLAIN_MESSAGES + source


def _filled(code: str, **expressions: str) -> str:
    return re.sub(r"\$(\w+)", lambda match: expressions[match[1]], code)


def _table(turns: Turns) -> str:
    return _mapping({"_".join(key): _turn(turn) for key, turn in turns.items()}, separator=",\n  ")


def _mapping(expressions: Mapping[str, str], separator: str = ", ") -> str:
    return "{ " + separator.join(f'"{key}": {expression}' for key, expression in expressions.items()) + " }"


def _turn(turn: Turn | None) -> str:
    if turn is None:
        return "false"
    trim = {"left": _stripped(turn.trim.left), "right": _stripped(turn.trim.right)} if turn.trim else {}
    return _mapping({"gap": _gap(turn.gap), **trim})


def _stripped(characters: str) -> str:
    return "spaces" if characters == SPACES else _string(characters)


def _gap(gap: str) -> str:
    first, *rest = re.split(f"([{DATE}{TOOLS}])(.*?)\\1", gap, flags=re.DOTALL)
    terms = [_string(first)]
    for mark, held, after in zip(rest[::3], map(_string, rest[1::3]), rest[2::3], strict=True):
        terms += [
            f"strftime_now({held})" if mark == DATE else f'(tools | map("tojson") | join({held}))',
            _string(after),
        ]
    return " ~ ".join(terms)


def _string(text: str) -> str:
    return _EDITED.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))
