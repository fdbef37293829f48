"""Reads the sharded checkpoints of FSDP and DeepSpeed, as if each were one ordinary file.

The large tensors stay on disk until a rank asks for the elements that it owns. Optimizer state is
keyed by the parameters' names.
"""

from typing import Any, NamedTuple

from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.peers import dcp, zero
from shardq8.checkpoint.peers.by_name import in_optimizer_order
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError

__all__ = ["Origin", "PeerCheckpoint", "in_optimizer_order", "read"]

_READERS = {reader.LIBRARY: reader for reader in (dcp, zero)}
_OF_ODD_CONTENT = (AssertionError, AttributeError, LookupError, TypeError, ValueError)


class Origin(NamedTuple):
    library: str
    is_verified: bool
    """Whether the files were compared with their checksums."""


class PeerCheckpoint(NamedTuple):
    content: dict[str, Any]
    origin: Origin
    size: int
    """This counts the bytes on disk."""


def read(location: Location, group: Group, weights_only: bool | None) -> PeerCheckpoint | None:
    """Returns None unless rank 0 finds such a folder there. Call it on every rank.

    No code from the files runs, unless `weights_only` is False.
    """
    with group.together():
        library = _library_of(location) if group.rank == 0 else None
    if (library := group.rank_zeros(library)) is None:
        return None
    with group.together(), sealed.blaming(location):
        if _library_of(location) != library:
            raise CheckpointError(
                f"rank 0 finds a checkpoint of {library} there, and rank {group.rank} does not. "
                "Every rank must see all of its files. Otherwise make one file of it with "
                "`shardq8 convert --to single`, which only rank 0 needs to see"
            )
        try:
            content, size = _READERS[library].read(location, group, weights_only)
        except CheckpointError:
            raise
        except _OF_ODD_CONTENT as error:
            raise CheckpointError(f"{library} did not write it in this form ({error!r})") from error
    return PeerCheckpoint(content, Origin(library, library == zero.LIBRARY), size)


def _library_of(location: Location) -> str | None:
    location.refresh()
    names = location.names() if location.is_folder() else []
    if folders.MANIFEST in names:
        return None
    return next((name for name, each in _READERS.items() if each.wrote(location, names)), None)
