from collections.abc import Collection

from encircle.errors import OptionError


def require_name(name: str, known: Collection[str], flag: str, kind: str) -> None:
    """Refuse a name that is not among `known`, and offer the nearest that are."""
    if name not in known:
        import difflib

        nearest = ", ".join(f"'{match}'" for match in difflib.get_close_matches(name, sorted(set(known)), 3, cutoff=0))
        raise OptionError(f"{flag}: the model has no {kind} '{name}'" + (f"; nearest: {nearest}" if nearest else ""))
