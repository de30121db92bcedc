"""Gives the keys that every JSON report starts with."""

from encircle.version import __version__

HEADER = {"format_version": 1, "encircle_version": __version__}
