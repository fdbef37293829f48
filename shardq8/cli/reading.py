"""What `inspect` and `convert` share."""

import argparse
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from shardq8.checkpoint import folders, layouts, tree
from shardq8.checkpoint.storage import Location
from shardq8.distributed.collectives import Group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint of either layout: a path or a URL")
    parser.add_argument(
        "--trust", action="store_true", help="unpickle any object, which lets the file run code"
    )


def bytes_on_disk(location: Location) -> int:
    if not location.is_folder():
        return location.size() if location.is_file() else 0
    names = (name for name in location.names() if folders.is_data_file(name))
    return sum((location / name).size() for name in names)


def read(arguments: argparse.Namespace, show_progress: bool | None) -> layouts.Loaded:
    """With `show_progress=None`, a bar appears only on a terminal."""
    total = bytes_on_disk(Location.of(arguments.path))
    hidden = None if show_progress is None else not show_progress
    with tqdm(desc="checking", total=total, unit="B", unit_scale=True, disable=hidden) as bar:
        loaded = layouts.read(arguments.path, Group(alone=True), not arguments.trust, bar.update)
        bar.update(total - bar.n)
    return loaded


def is_optimizer(node: Any) -> bool:
    return isinstance(node, Mapping) and "param_groups" in node and "state" in node


def optimizers(content: Any) -> dict[tree.Path, Any]:
    """Wherever they are: Fabric lets users choose their own keys."""
    return tree.find(content, is_optimizer)
