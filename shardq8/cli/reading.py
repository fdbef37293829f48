"""What the commands that read a checkpoint share."""

import argparse
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from shardq8.checkpoint import reading, tree
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.store.location import Location
from shardq8.cli import limits
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError

_OF_ODD_VALUES = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint of either layout: a path or a URL")
    add_trust(parser)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust",
        action="store_true",
        help="unpickle any object, which lets the file run code, and lift the limits on its size",
    )


def read(arguments: argparse.Namespace, keep: bool) -> reading.Loaded:
    """Reads and checks the command's checkpoint, with a progress bar on a terminal."""
    if not arguments.trust:
        limits.check_checkpoint(Location.of(arguments.path))
    with tqdm(desc="checking", unit="B", unit_scale=True, disable=None) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        try:
            alone = Group(alone=True)
            return reading.read(arguments.path, alone, not arguments.trust, progress, keep)
        except (CheckpointError, OSError, ImportError):
            raise
        except Exception:
            with blaming(arguments.path):  # the reader has named the file in its own errors
                raise


def is_optimizer(node: Any) -> bool:
    return isinstance(node, Mapping) and "param_groups" in node and "state" in node


def optimizers(content: Any) -> dict[tree.Path, Any]:
    """Finds optimizers' state dicts under any key, since Fabric lets users choose their own."""
    return tree.find(content, is_optimizer)


@contextlib.contextmanager
def blaming(location: object) -> Iterator[None]:
    """Reports an error in using a file's content as a fault of that file."""
    with sealed.blaming(location):
        try:
            yield
        except CheckpointError:
            raise
        except RecursionError as error:
            raise CheckpointError("it nests containers too deeply") from error
        except _OF_ODD_VALUES as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise CheckpointError(f"its content is malformed ({cause})") from error
