"""The `shardq8` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardq8._text import printable
from shardq8._version import __version__
from shardq8.cli import check, convert, inspect, plan

_LONGEST_LINE = 1000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_one_line(message))


def _one_line(message: str) -> str:
    """Cuts the middle out of a long message, so that the advice at its end is kept."""
    if len(message) > _LONGEST_LINE:
        message = f"{message[: _LONGEST_LINE // 2]} ... {message[-_LONGEST_LINE // 2 :]}"
    return printable(message)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser("shardq8", description="Sharded 8-bit optimizer state.")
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
        message = _one_line(str(error)).replace("pass weights_only=False", "pass --trust")
        print(f"shardq8: {message}", file=sys.stderr)
        return 1
