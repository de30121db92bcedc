"""Reads encircle.toml, and gives each output the arguments of its call of `convert`."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from encircle.driver.building.schema import DYNAMIC, FORMAT_VERSION, PATH_KEYS, mistakes_in
from encircle.errors import OptionError
from encircle.files import file_name, note_read

Settings = dict[str, Any]
"""It holds the arguments of `convert` by name. Paths are as the file has them, so they start at its folder."""


def read_settings(path: Path, overrides: Settings | None = None) -> dict[str, Settings]:
    """Return the settings of each output, by its name. The `overrides` hold for all."""
    note_read(path)
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise OptionError(f"{path} is not text in UTF-8, as TOML must be") from error
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}") from error
    version = document.get("version", FORMAT_VERSION)
    if type(version) is not int or version < 1:
        raise OptionError(f"{path}: version takes the number of the format, {FORMAT_VERSION}, not {version!r}")
    if version > FORMAT_VERSION:
        reason = f"{path} has version {version} of the format, and this release reads up to {FORMAT_VERSION}"
        raise OptionError(reason, hint="upgrade encircle")
    _refuse(path, mistakes_in(document))
    common = document.get("common", {})
    outputs = {name: _merged(common, own | (overrides or {})) for name, own in document.get("outputs", {}).items()}
    lacking = [] if "version" in document else [f"version = {FORMAT_VERSION} is missing at the top"]
    lacking += [] if outputs else ["there is no table [outputs.NAME]"]
    for name, settings in outputs.items():
        lacking += [f"outputs.{name} has no {key}" for key in ("source", "output") if not settings.get(key)]
    _refuse(path, lacking)
    return {name: with_paths(_with_dynamic_dimensions(settings), file_name) for name, settings in outputs.items()}


def _refuse(path: Path, mistakes: list[str]) -> None:
    if mistakes:
        raise OptionError(f"{path}: {'; '.join(mistakes)}")


def _merged(common: Settings, own: Settings) -> Settings:
    """An output's table adds to the common one. Any other value replaces the common one, and false takes it back."""
    merged = common | own
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(common.get(key), dict):
            merged[key] = common[key] | value
    return {key: value for key, value in sorted(merged.items()) if value is not False}


def _with_dynamic_dimensions(settings: Settings) -> Settings:
    changed = dict(settings)
    if shapes := settings.get("input_shapes"):
        changed["input_shapes"] = {
            name: [None if size == DYNAMIC else size for size in shape] for name, shape in shapes.items()
        }
    if signatures := settings.get("signatures"):
        changed["signatures"] = {name: _with_dynamic_dimensions(own) for name, own in signatures.items()}
    return changed


def with_paths(settings: Mapping[str, Any], change: Callable[[str], object]) -> Settings:
    """Return the settings with each path changed, in the signatures too."""
    changed = dict(settings)
    for key in changed.keys() & PATH_KEYS:
        if isinstance(value := settings[key], list):
            changed[key] = [change(each) for each in value]
        elif isinstance(value, str):
            changed[key] = change(value)
    if signatures := settings.get("signatures"):
        changed["signatures"] = {name: with_paths(own, change) for name, own in signatures.items()}
    return changed
