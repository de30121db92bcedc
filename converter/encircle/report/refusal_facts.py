"""Turns a refusal into the form of schemas/report.schema.json. A wrong flag ends here too, so it imports little."""

from typing import Any

from encircle.errors import ConversionError
from encircle.report.header import HEADER


def of_error(error: ConversionError) -> dict[str, Any]:
    """Return the report's entry `error`."""
    return {
        "code": error.code,
        "message": str(error),
        "reason": error.reason,
        "signature": error.signature,
        "node": str(error.nodes[-1]) if error.nodes else None,
        "hint": "; ".join(error.advice) or None,
        "more_problems": error.more_problems,
    }


def of_refusal(command: str, error: ConversionError) -> dict[str, Any]:
    """Return the whole report of a command that has nothing to tell but its refusal."""
    return {**HEADER, "command": command, "error": of_error(error)}
