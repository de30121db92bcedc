"""Finds the layout of a chat by rendering its template with marks for messages. What it finds is only a guess."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from encircle.frontend.chat.layout import DATE, SPACES, TOOLS, Thoughts, Trim, Turn, Turns
from encircle.frontend.chat.rendering import Conversation, Template

Render = Callable[[Conversation], str | None]
_TRIMS = [Trim(*sides) for sides in itertools.product(("", "\n", SPACES), repeat=2)]
_MOST_TAGS = 40


def example_tools(names: Iterable[str]) -> list[dict[str, object]]:
    parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "<é>"}}, "required": ["at"]}
    functions = ({"name": name, "description": f"Gets the {name}.", "parameters": parameters} for name in names)
    return [{"type": "function", "function": function} for function in functions]


def marked(roles: Sequence[str]) -> list[tuple[str, str]]:
    """Return a conversation whose texts no template holds."""
    return [(role, f"Qz{number}q") for number, role in enumerate(roles)]


def pairs_of(roles: Sequence[str]) -> list[tuple[str, str]]:
    return list(itertools.pairwise(["start", *roles, "end"]))


def probe(template: Template, variables: Mapping[str, object]) -> Render:
    """Return a function that renders with marks in place of the date and of the tools, which change with the app."""
    tools = example_tools(["first", "second"])
    given = {**variables, "strftime_now": lambda form: f"{DATE}{form}{DATE}"}
    if "tools" not in variables:
        return lambda conversation: template.text_or_none(conversation, **given)
    listed = re.compile("(.*?)".join(re.escape(json.dumps(tool, ensure_ascii=False)) for tool in tools), re.DOTALL)

    def render(conversation: Conversation) -> str | None:
        text = template.text_or_none(conversation, **given | {"tools": tools})
        return text and listed.sub(lambda match: f"{TOOLS}{match[1]}{TOOLS}", text)

    return render


def turns_in(render: Render, roles: Sequence[str]) -> Turns:
    """Return the turns of a chat with these roles, or none if the template fails on it."""
    conversation = marked(roles)
    if (whole := render(conversation)) is None:
        return {}
    # A gap runs up to the next message that is shown. One that is left out thus takes the gap, and the next has none.
    gaps = iter(re.split(r"Qz\d+q", whole))
    turns, follows_text = Turns(), True
    for index, pair in enumerate(pairs_of(roles)):
        is_shown = index < len(roles) and conversation[index][1] in whole
        trim = (_trim_of(render, conversation, index) or Trim()) if is_shown else None
        turns.setdefault(pair, Turn(next(gaps) if follows_text else "", trim))
        follows_text = is_shown
    return turns


def thoughts_of(render: Render, literals: Iterable[str]) -> Thoughts | None:
    """Return the tags, among those in the template, whose content an earlier answer loses."""
    tags = list(dict.fromkeys(tag for text in literals for tag in re.findall(r"<[^<>\s]+>", text)))[:_MOST_TAGS]
    conversation = marked(["user", "assistant", "user"])
    if conversation[1][1] not in (render(conversation) or ""):
        return None
    for end in tags:
        for start in (end.replace("/", ""), *tags):
            if trim := _trim_of(render, conversation, 1, f"{start}Let me see.{end}"):
                return Thoughts(start, end, trim)
    return None


def _trim_of(render: Render, conversation: Conversation, index: int, lost: str = "") -> Trim | None:
    """Return how the message at `index` is stripped, if that and losing the text `lost` is all that happens to it."""
    role, mark = conversation[index]
    padded = f"\n {mark} \n"
    got = render([*conversation[:index], (role, lost + padded), *conversation[index + 1 :]])
    plain = render(conversation) or ""
    return next((trim for trim in _TRIMS if got == plain.replace(mark, trim.of(padded))), None)
