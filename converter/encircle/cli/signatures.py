"""`--signature NAME[=MODEL.onnx]`. The flags about a source that follow it belong to that signature alone."""

import argparse
from typing import Any

from encircle.cli.parser import Parser
from encircle.options import OWN_TO_A_SIGNATURE


class Signature(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        name, has_source, source = str(values).partition("=")
        signatures = namespace.signatures or {}
        if not name or name in signatures or (has_source and not source):
            parser.error(f"{option} takes a new NAME or NAME=MODEL.onnx, not {values!r}")
        assert isinstance(parser, Parser)
        for keyword in OWN_TO_A_SIGNATURE:
            parser.given.pop(keyword, None)
        if signatures:
            _end_last(namespace)
        else:
            namespace.common = _taken(namespace)
        namespace.signatures = signatures | {name: {"source": source} if source else {}}


def end_signatures(namespace: argparse.Namespace) -> None:
    """After parsing: the last signature gets its flags, and those before the first hold for all again."""
    if namespace.signatures:
        _end_last(namespace)
        vars(namespace).update(namespace.common)


def _end_last(namespace: argparse.Namespace) -> None:
    next(reversed(namespace.signatures.values())).update(_taken(namespace))


def _taken(namespace: argparse.Namespace) -> dict[str, Any]:
    given = {keyword: value for keyword in OWN_TO_A_SIGNATURE if (value := getattr(namespace, keyword))}
    vars(namespace).update(dict.fromkeys(given))
    return given
