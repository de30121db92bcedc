"""The subcommand `encircle build`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import encircle
from encircle.cli.parser import add_json_flag
from encircle.cli.terminal import stage_display

if TYPE_CHECKING:
    from encircle.driver.building.results import BuildReport


def add_build_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE.toml", help="the settings (default: encircle.toml)")
    parser.add_argument("names", nargs="*", default=[], metavar="NAME", help="the outputs to build (default: all)")
    parser.add_argument("-j", "--jobs", type=int, metavar="N", help="convert so many at once (default: one per core)")
    parser.add_argument("--force", action="store_true", help="also convert what is up to date")
    parser.add_argument("--strict", action="store_true", help="fail an output on any warning")
    add_json_flag(parser)
    parser.add_argument("--schema", action="store_true", help="only print the JSON Schema of the settings")


def run_build(arguments: Namespace) -> "BuildReport | list[str]":
    if arguments.schema:
        from encircle.driver.building.schema import build_schema

        return json.dumps(build_schema(), indent=2).split("\n")
    words = [*filter(None, [arguments.file]), *arguments.names]
    has_file = words and (words[0].lower().endswith(".toml") or os.path.dirname(words[0]))
    file, *names = words if has_file else ["encircle.toml", *words]
    with stage_display(sys.stderr.isatty() and not arguments.quiet):
        return encircle.build(file, names, jobs=arguments.jobs, force=arguments.force, strict=arguments.strict)
