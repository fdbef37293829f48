"""What the commands that read a checkpoint share."""

import argparse
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from shardq8.checkpoint import reading, tree
from shardq8.comm.group import Group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint of either layout: a path or a URL")
    add_trust(parser)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="unpickle any object, which lets the file run code"
    )


def read(arguments: argparse.Namespace, keep: bool) -> reading.Loaded:
    """Its progress bar appears only on a terminal."""
    with tqdm(desc="checking", unit="B", unit_scale=True, disable=None) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return reading.read(arguments.path, Group(alone=True), not arguments.trust, progress, keep)


def is_optimizer(node: Any) -> bool:
    return isinstance(node, Mapping) and "param_groups" in node and "state" in node


def optimizers(content: Any) -> dict[tree.Path, Any]:
    """Wherever they are: Fabric lets users choose their own keys."""
    return tree.find(content, is_optimizer)
