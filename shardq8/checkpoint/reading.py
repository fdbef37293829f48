"""Finds one whole checkpoint at a path, the same for all ranks, while another job may be saving.

A local file is opened once, and used only through that handle. A folder's files have names that
no other save uses, so a save can only make them vanish. Then, or when a download mixes two
versions, the read starts again.
"""

import copy
from collections.abc import Collection
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

from shardq8._log import log
from shardq8.checkpoint import peers
from shardq8.checkpoint.background import BACKGROUND
from shardq8.checkpoint.failures import dropping_locals
from shardq8.checkpoint.format import sealed, sharded_read
from shardq8.checkpoint.format.manifest import Manifest
from shardq8.checkpoint.format.sharded_read import Progress
from shardq8.checkpoint.store import folders, reader
from shardq8.checkpoint.store.location import Location, PathLike
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.state_dict import matching

ATTEMPTS = 100


class Loaded(NamedTuple):
    content: Any
    location: Location
    record: Manifest | sealed.Verified | peers.Origin
    size: int
    """This counts the bytes on disk, apart from a manifest."""


class _Request(NamedTuple):
    group: Group
    follows: bool
    weights_only: bool | None
    progress: Progress
    keep: bool
    whole_weights: bool


class _Sighting(NamedTuple):
    """Says what one rank found at the path. It stays small, since all ranks exchange these."""

    follows: bool
    """It is true on a rank other than 0 that was given the same path as rank 0."""
    layout: str | None = None
    """It is "absent" if nothing is there, and None if the rank has not looked."""
    identity: tuple[int, int] | None = None


@dropping_locals()
def read(
    path: PathLike,
    group: Group,
    weights_only: bool | None = True,
    progress: Progress = lambda *_: None,
    keep: bool = True,
    whole_weights: bool = True,
) -> Loaded:
    """Reads a checkpoint. Call it on every rank, and keep only what `detach` makes of the content.

    `weights_only` is torch.load's. The last two options concern the sharded layout. Without `keep`
    its tensors are checked but stay on disk. Without `whole_weights`, each rank later takes only
    its own rows of the weights.
    """
    with group.together():
        BACKGROUND.wait()
        location = Location.of(path)
        stamp = folders.version(location) if group.rank == 0 else None
    follows = group.rank_zeros(str(location)) == str(location) and group.rank != 0
    request = _Request(group, follows, weights_only, progress, keep, keep and whole_weights)
    for _ in range(ATTEMPTS):
        try:
            with ExitStack() as files:
                return _attempt(location, request, files)
        except (OSError, CheckpointError) as error:
            failure = error
            with group.together():
                earlier, stamp = stamp, folders.version(location) if group.rank == 0 else None
        if group.rank_zeros(stamp == earlier):
            # Only now, so that loading our own checkpoints takes no further request.
            if found := peers.read(location, group, weights_only):
                return Loaded(found.content, location, found.origin, found.size)
            raise failure
    raise CheckpointError(
        f"Cannot load {location}: another job replaced it during each of {ATTEMPTS} attempts. "
        "Let that job save less often, or load a checkpoint that it does not overwrite."
    )


def detach(content: Any, but: Collection[str] = ()) -> Any:
    """Copies all but these keys of `content` out of its files. Call it on every rank."""
    if but:
        return {**content, **detach({k: v for k, v in content.items() if k not in but})}
    return copy.deepcopy(sharded_read.materialise(content))


def _attempt(location: Location, request: _Request, files: ExitStack) -> Loaded:
    group, follows, weights_only, progress, keep, whole_weights = request
    with group.together():
        location = location.resolved()  # a save may move a link while we read
        sighting, file, verified = _look(location, follows, files)
    first, *others = group.everyones(sighting)
    for rank, other in enumerate(others, 1):
        if not other.follows and other != first:
            raise CheckpointError(
                f"Cannot load {location}: ranks 0 and {rank} found different checkpoints. "
                "Give every rank the same path."
            )
    if first.layout == "sharded":
        shared = not any(other.layout in ("single", "absent") for other in others)
        file = reader.share_rank_zeros(file, group, files)
        readers = group.size if shared else 1
        content, contents = sharded_read.read(
            location, file, group, readers, weights_only, keep, whole_weights, progress
        )
        return Loaded(content, location, contents, contents.size)

    if any(other.identity != first.identity for other in others):
        if group.rank == 0 and any(o.identity not in (None, first.identity) for o in others):
            log.warning("The ranks found different files at %s. All load rank 0's.", location)
        file, verified = reader.share_rank_zeros(file, group, files), group.rank_zeros(verified)
    assert file is not None
    assert verified is not None
    with group.together(), sealed.blaming(location):
        content = sealed.load(file, weights_only, mapped=verified.plain)
        matching.note_origin(content)
    progress(size := reader.size_of(file), size)
    return Loaded(content, location, verified, size)


def _look(
    location: Location, follows: bool, files: ExitStack
) -> tuple[_Sighting, IO[bytes] | None, sealed.Verified | None]:
    """Opens the file or the manifest, unless rank 0 will pass it on."""
    location.refresh()
    if follows and not location.is_local:
        return _Sighting(follows), None, None
    kind = location.kind()
    if follows and kind != "file":
        return _Sighting(follows, "sharded" if kind else "absent"), None, None
    if kind is None:
        location.require_bucket()
        raise FileNotFoundError(f"Checkpoint file not found: {location}")
    if kind == "directory":
        file = sharded_read.open_manifest(location, files)
        size = reader.size_of(file)
        return _Sighting(follows, "sharded", (size, sealed.checksum(file, size))), file, None
    folders.require_whole(location)
    with sealed.blaming(location):
        version = location.version()
        file = reader.open_whole(location, files)
        size, verified = reader.size_of(file), sealed.verify(file)
        # Without a seal, a download that mixes two versions could pass for a whole file.
        if not location.is_local and verified.version is None and location.version() != version:
            raise CheckpointError("it changed while it was read")
    identity = size, sealed.checksum(file, size) if verified.checksum is None else verified.checksum
    return _Sighting(follows, "single", identity), file, verified
