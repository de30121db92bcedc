"""HTML in which every string is text unless it is marked otherwise, so that no name from a model becomes markup."""

import html

from encircle.errors import one_line


class Markup(str):
    """Finished HTML."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute's `_` stands for `-`, and is dropped at the end."""
    settings = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{settings}>{''.join(map(_escaped, children))}</{name}>")


def _escaped(content: object) -> str:
    return content if isinstance(content, Markup) else html.escape(one_line(str(content)))
