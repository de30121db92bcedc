"""Reads the tokenizer, stop tokens and chat template from the files that exporters leave beside a model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from encircle.errors import OptionError

_MOST_BYTES = 128 << 20
_CONFIG_FILES = ("generation_config.json", "genai_config.json", "config.json")
_PLAIN_MESSAGES = (
    "{%- set plain = namespace(messages=[]) %}{%- for each in messages %}"
    "{%- set text = each.content if each.content is string else (each.content or []) | map(attribute='text') | join %}"
    "{%- set plain.messages = plain.messages + [dict(each, content=text)] %}"
    "{%- endfor %}{%- set messages = plain.messages %}"
)
"""LiteRT-LM gives a message's content as a list of parts, where a text model's template expects a string."""


class Tokenizer(NamedTuple):
    """Describes a tokenizer. `start` is the token before every text, and `size` is one more than the largest token."""

    path: Path
    size: int
    start: int | None
    stops: list[int]
    template: str | None
    files: list[Path]


def read_tokenizer(given: Path | None, model: Path | None) -> Tokenizer:
    """Read `given`, a tokenizer.json or its folder, and the config files beside it or else beside the model."""
    path = given or (model and model.parent)
    path = path / "tokenizer.json" if path and path.is_dir() else path
    if path is None or not path.exists():
        missing = f"there is no {path}" if path else "the model has no folder"
        raise OptionError(f"a .litertlm needs the model's tokenizer, and {missing}", hint="give it with --tokenizer")
    folders = [path.parent, *([model.parent] if model else [])]
    names = (*_CONFIG_FILES, "tokenizer_config.json", "chat_template.jinja")
    files = {name: folder / name for folder in reversed(folders) for name in names if (folder / name).exists()}
    description = _object(path)
    tokens = _tokens(description, path)
    config_path = files.get("tokenizer_config.json", path)
    config = _object(config_path) if config_path is not path else {}
    special = {key: _content(config.get(key), key, config_path) for key in ("bos_token", "eos_token")}
    size = max(tokens.values()) + 1

    stops = [stop for name in _CONFIG_FILES if name in files for stop in _stops(files[name], size)]
    stops += [tokens[name] for name in [special["eos_token"]] if name in tokens]
    if not stops:
        raise OptionError(f"no stop token is named beside {path}: give eos_token_id in a generation_config.json")
    starts = _adds_start(description.get("post_processor"), special["bos_token"]) or config.get("add_bos_token") is True
    start = tokens.get(special["bos_token"]) if starts else None
    jinja = files.get("chat_template.jinja")
    template = _text(jinja) if jinja else _template(config.get("chat_template"), config_path)
    if template:
        template = _preamble(special | ({} if start is None else {"bos_token": ""})) + template
    return Tokenizer(path, size, start, list(dict.fromkeys(stops)), template, [path, *files.values()])


def _preamble(special: dict[str, str]) -> str:
    """Return template code that defines the special tokens, which LiteRT-LM does not, and flattens the messages."""
    lines = (f"{{%- set {key} = {json.dumps(text, ensure_ascii=False)} %}}" for key, text in special.items())
    return "".join(lines) + _PLAIN_MESSAGES


def _text(path: Path) -> str:
    if not path.is_file():
        raise OptionError(f"{path} is not a regular file")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise OptionError(f"{path} passes the limit of {_MOST_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise OptionError(f"{path} cannot be read: {error.strerror or error}") from error
    except UnicodeError as error:
        raise OptionError(f"{path} is not text in UTF-8") from error


def _object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_text(path))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise OptionError(f"{path} must hold a JSON object")
    return content


def _is_token(number: object) -> bool:
    return type(number) is int and 0 <= number < 2**31


def _tokens(description: dict[str, Any], path: Path) -> dict[str, int]:
    """Return the id of each token. A Unigram model lists its pieces in order, and the others number them."""
    try:
        listed = description["model"]["vocab"]
        tokens = dict(listed) if isinstance(listed, dict) else {piece: at for at, (piece, _) in enumerate(listed)}
        tokens |= {added["content"]: added["id"] for added in description.get("added_tokens") or ()}
    except (KeyError, TypeError, ValueError):
        tokens = {}
    if not tokens or not all(map(_is_token, tokens.values())):
        raise OptionError(f"{path} is no tokenizer.json: it lacks a vocabulary of numbered tokens")
    return tokens


def _string(given: object, key: str, path: Path) -> str:
    if not isinstance(given, str) or any("\ud800" <= letter <= "\udfff" for letter in given):
        raise OptionError(f"{path}: {key} must be text")
    return given


def _content(given: object, key: str, path: Path) -> str:
    if given is None:
        return ""
    return _string(given.get("content") if isinstance(given, dict) else given, key, path)


def _stops(path: Path, size: int) -> list[int]:
    config = _object(path)
    inner = config.get("model")  # onnxruntime-genai nests its keys under "model".
    given = (inner if isinstance(inner, dict) else config).get("eos_token_id")
    if given is None:
        return []
    stops = given if isinstance(given, list) else [given]
    if not all(_is_token(stop) and stop < size for stop in stops):
        raise OptionError(f"{path}: eos_token_id must be one or more of the tokenizer's {size:,} tokens")
    return stops


def _adds_start(processor: object, token: str) -> bool:
    match processor:
        case {"single": [{"SpecialToken": {"id": first}}, *_]}:
            return bool(first == token)
        case {"processors": [*steps]}:
            return any(_adds_start(step, token) for step in steps if isinstance(step, dict) and "single" in step)
    return False


def _template(given: object, path: Path) -> str | None:
    """Return the chat template, or of several the one named "default"."""
    if isinstance(given, list):
        named = (each.get("template") for each in given if isinstance(each, dict) and each.get("name") == "default")
        given = next(named, None)
    return None if given is None else _string(given, "chat_template", path)
