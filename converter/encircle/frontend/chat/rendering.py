"""Renders a chat template in Jinja2's sandbox, as transformers does. Only a child process with limits may call this."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Conversation = Sequence[tuple[str, str]]
"""It holds the role and the text of each message."""
MOST_CHARACTERS = 1 << 20


class _Generation(Extension):
    """Accepts the tag with which a template marks the answers for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja2 declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_raise, strftime_now=datetime.now(UTC).strftime)  # LiteRT-LM's is UTC.


class RenderError(Exception):
    """A template has no text for a conversation, or cannot be parsed."""


class Template:
    """Holds a compiled template. `variables` are the names that it reads, and `literals` are its strings."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            tree = _ENVIRONMENT.parse(source)
            constants = (node.value for node in tree.find_all(nodes.Const))
            self.literals = list(dict.fromkeys(each for each in constants if isinstance(each, str)))
            self.variables = meta.find_undeclared_variables(tree) - special_tokens.keys()
            self._compiled = _ENVIRONMENT.from_string(tree, {**special_tokens, "tools": None, "documents": None})
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise RenderError(f"Jinja2 cannot parse it: {error}") from error
        self._takes_parts = not self._shows_text(as_parts=False) and self._shows_text(as_parts=True)

    def _shows_text(self, *, as_parts: bool) -> bool:
        """Tell whether a message appears in this form. A template for images reads its text from a list of parts."""
        self._takes_parts = as_parts
        return "Qzq" in (self.text_or_none([("user", "Qzq")]) or "")

    def text(self, conversation: Conversation, **variables: object) -> str:
        """Return the prompt after which the model answers this conversation."""
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}
            for role, text in conversation
        ]
        try:
            text = self._compiled.render({"messages": messages, "add_generation_prompt": True, **variables})
        except MemoryError:
            raise
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise RenderError(f"Jinja2 cannot render it: {error}") from error
        if len(text) > MOST_CHARACTERS:
            raise RenderError(f"its prompt passes the limit of {MOST_CHARACTERS:,} characters")
        if any("\ud800" <= letter <= "\udfff" for letter in set(text)):
            raise RenderError("its prompt is no valid Unicode")
        return text

    def text_or_none(self, conversation: Conversation, **variables: object) -> str | None:
        try:
            return self.text(conversation, **variables)
        except RenderError:
            return None


def prompts_of(source: str, special_tokens: Mapping[str, str], chats: Sequence[Conversation]) -> list[str | None]:
    """Return the prompt for each conversation, or None where the template gives none."""
    try:
        template = Template(source, special_tokens)
    except RenderError:
        return [None] * len(chats)
    return [template.text_or_none(each) for each in chats]
