"""The `shardq8` command."""

import argparse
import sys
from collections.abc import Sequence

from shardq8._text import printable
from shardq8._version import __version__
from shardq8.cli import check, convert, inspect, plan


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("shardq8", description="Sharded 8-bit optimizer state.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (check, plan, inspect, convert):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (OSError, ValueError, ImportError) as error:
        message = printable(error).replace("pass weights_only=False", "pass --trust")
        print(f"shardq8: {message}", file=sys.stderr)
        return 1
