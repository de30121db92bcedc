"""Reads the tokenizer, stop tokens and chat template from the files that exporters leave beside a model."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from encircle.errors import OptionError
from encircle.files import StrPath, note_read

_MOST_BYTES = 128 << 20
_CONFIG_FILES = ("generation_config.json", "genai_config.json", "config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_MOST_TEMPLATE_CHARACTERS = 1 << 20
NO_TEMPLATE = "none"
SEAM = "\ufdd0"
"""The bundle's tokenizer drops this noncharacter. The text behind it is then not the first, and gets no space."""


class ChatTokens(NamedTuple):
    """Holds, as text, the tokens that a chat template must know of."""

    special: dict[str, str]
    """A template reads these by name, as in `eos_token`."""
    start: str
    stops: list[str]
    added: tuple[str, ...]
    taking_spaces: set[str]
    """These added tokens take in the white space that follows them."""
    spaces_first_word: bool
    """This says whether the tokenizer puts a space before a text, but not behind an added token."""


class Tokenizer(NamedTuple):
    """Describes a tokenizer. `start` is the token before every text, and `size` is one more than the largest token."""

    path: Path
    size: int
    start: int | None
    stops: list[int]
    template: str | None
    template_path: Path
    chat: ChatTokens


def read_tokenizer(given: Path | None, model: Path | None, own_template: StrPath | None = None) -> Tokenizer:
    """Read `given`, a tokenizer.json or its folder, and the config files beside it or else beside the model."""
    path = given or (model and model.parent)
    path = path / "tokenizer.json" if path and path.is_dir() else path
    if path is None or not path.exists():
        missing = f"there is no {path}" if path else "the model has no folder"
        raise OptionError(f"a .litertlm needs the model's tokenizer, and {missing}", hint="give it with --tokenizer")
    folders = [path.parent, *([model.parent] if model else [])]
    names = (*_CONFIG_FILES, *_TOKENIZER_FILES)
    note_read(path, *(folder / name for folder in folders for name in names))  # It also counts that one is absent.
    files = {name: folder / name for folder in reversed(folders) for name in names if (folder / name).exists()}
    description = _object(path)
    tokens = _tokens(description, path)
    config_path = files.get("tokenizer_config.json", path)
    config = _object(config_path) if config_path is not path else {}
    older = files.get("special_tokens_map.json")
    special = (_special_tokens(_object(older), older) if older else {}) | _special_tokens(config, config_path)
    bos, size = special.get("bos_token", ""), max(tokens.values()) + 1

    stops = [stop for name in _CONFIG_FILES if name in files for stop in _stops(files[name], size)]
    stops += [tokens[name] for name in [special.get("eos_token", "")] if name in tokens]
    if not stops:
        raise OptionError(f"no stop token is named beside {path}: give eos_token_id in a generation_config.json")
    starts = _adds_start(description.get("post_processor"), bos) or config.get("add_bos_token") is True
    start = tokens.get(bos) if starts else None
    added = {each["content"]: each.get("rstrip") for each in description.get("added_tokens") or ()}
    chat = ChatTokens(
        special,
        start="" if start is None else bos,
        stops=[text for text, number in tokens.items() if number in stops],
        added=tuple(added),
        taking_spaces=set(filter(added.get, added)),
        spaces_first_word=_spaces_first_word(description.get("pre_tokenizer")),
    )
    origin = files.get("chat_template.jinja", config_path) if own_template is None else Path(own_template)
    template = None if own_template == NO_TEMPLATE or origin is path else _template_in(origin)
    if own_template not in (None, NO_TEMPLATE) and not template:
        raise OptionError(f"--chat-template: {origin} holds no template")
    return Tokenizer(path, size, start, list(dict.fromkeys(stops)), template, origin, chat)


def description_for_litert_lm(tokenizer: Tokenizer, *, drops_seams: bool) -> str:
    """Return tokenizer.json without truncation and padding, which transformers resets and LiteRT-LM would obey."""
    description = _object(tokenizer.path) | {"truncation": None, "padding": None}
    if drops_seams:
        steps = [{"type": "Replace", "pattern": {"String": SEAM}, "content": ""}, description.get("normalizer")]
        description["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
    return json.dumps(description, separators=(",", ":"))


def _special_tokens(config: dict[str, Any], path: Path) -> dict[str, str]:
    """Return the tokens that a config names. Other keys that end in "_token", such as add_bos_token, hold no text."""
    extra = config.get("extra_special_tokens")
    named = config | (extra if isinstance(extra, dict) else {})
    return {
        key: _string(given.get("content") if isinstance(given, dict) else given, key, path)
        for key, given in named.items()
        if re.fullmatch(r"[a-z]\w*_token", key, re.ASCII) and not isinstance(given, bool | None)
    }


def _spaces_first_word(splitter: object) -> bool:
    match splitter:
        case {"type": "Metaspace", "prepend_scheme": "first"}:
            return True
        case {"pretokenizers": [*steps]}:
            return any(
                _spaces_first_word(step) for step in steps if isinstance(step, dict) and "prepend_scheme" in step
            )
    return False


def _text(path: Path) -> str:
    if not path.is_file():
        raise OptionError(f"{path} is not a regular file" if path.exists() else f"there is no {path}")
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
    if not tokens or not all(isinstance(text, str) and _is_token(number) for text, number in tokens.items()):
        raise OptionError(f"{path} is no tokenizer.json: it lacks a vocabulary of numbered tokens")
    return tokens


def _string(given: object, key: str, path: Path) -> str:
    if not isinstance(given, str) or any("\ud800" <= letter <= "\udfff" for letter in given):
        raise OptionError(f"{path}: {key} must be text")
    return given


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


def _template_in(path: Path) -> str | None:
    """Return the text of a Jinja file, or a JSON file's chat template. Of several, that is the one named "default"."""
    given = _object(path).get("chat_template") if path.suffix == ".json" else _text(path)
    if isinstance(given, list):
        named = (each.get("template") for each in given if isinstance(each, dict) and each.get("name") == "default")
        given = next(named, None)
    template = None if given is None else _string(given, "chat_template", path)
    if template and len(template) > _MOST_TEMPLATE_CHARACTERS:
        raise OptionError(f"{path}: the chat template passes the limit of {_MOST_TEMPLATE_CHARACTERS:,} characters")
    return template
