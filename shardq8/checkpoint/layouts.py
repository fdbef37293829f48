"""Writes, reads and removes a checkpoint in either layout. All but removal are collective."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardq8 import _torch_private
from shardq8.checkpoint import folders, sealed, sharded_read, sharded_write, single, tree
from shardq8.checkpoint.background import BACKGROUND
from shardq8.checkpoint.manifest import Manifest
from shardq8.checkpoint.storage import Location, PathLike
from shardq8.distributed import side_group
from shardq8.distributed.collectives import Group
from shardq8.optim import mesh
from shardq8.optim.saved import CheckpointError


class Loaded(NamedTuple):
    content: Any
    location: Location
    source: Manifest | sealed.Verified


def check_layout(layout: object, background: bool = False) -> None:
    if layout not in ("single", "sharded"):
        raise ValueError(f"The layout must be 'single' or 'sharded', not {layout!r}.")
    if background and layout != "sharded":
        raise ValueError("A background save needs layout='sharded'.")


def replicated_weights(module: nn.Module) -> list[Tensor]:
    """Those that every rank holds alike, so that each can write a part."""
    ignored = _torch_private.names_ignored_by_ddp(module)
    return [param for name, param in module.named_parameters() if name not in ignored]


def write(
    content: Any,
    path: PathLike,
    group: Group,
    layout: str,
    replicated: Sequence[Tensor] = (),
    background: bool = False,
) -> Future[None] | None:
    with group.together():
        if background:
            BACKGROUND.make_room()
        else:
            BACKGROUND.wait()
        check_layout(layout, background)
        target = Location.of(path).destination()
        if tree.find(content, mesh.is_dtensor):
            raise TypeError("This model is sharded by FSDP2. Use torch.distributed.checkpoint.")
    # Rank 0 decides, since a path with a time in it differs from rank to rank.
    inner_path, layout, background = group.rank_zeros((target.path, layout, background))
    target = Location(target.fs, inner_path)

    if layout == "single":
        single.save(content, group, functools.partial(single.write_file, target))
        return None
    job = sharded_write.plan(content, replicated, group)
    if not background:
        sharded_write.write(job, target, group)
        return None
    with group.together():
        job = job.snapshot()
    work = functools.partial(sharded_write.write, job, target, side_group.connect(group))
    return BACKGROUND.save(target.path, work)


def read(
    path: PathLike,
    group: Group,
    weights_only: bool = True,
    progress: Callable[[int], object] = lambda _: None,
) -> Loaded:
    """The content may depend on the files. Keep only what `detach` returns."""
    source: Manifest | sealed.Verified
    with group.together():
        BACKGROUND.wait()
        location = Location.of(path).resolved()  # a save may move a link while we read
        location.refresh()
        if location.is_folder():
            source = sharded_read.read_manifest(location)
        elif location.is_file():
            folders.require_whole(location)
            source = sealed.verify(location)
            content = sealed.load(location, weights_only, mapped=source.plain)
            progress(location.size())
        else:
            raise FileNotFoundError(f"Checkpoint file not found: {location}")
    identities = group.everyones(source.files if isinstance(source, Manifest) else source)
    with sealed.blaming(location):
        for rank, identity in enumerate(identities):
            if identity != identities[0]:
                raise CheckpointError(f"ranks 0 and {rank} found different checkpoints")
    if isinstance(source, Manifest):
        content = sharded_read.read(location, source, group, weights_only, progress)
    return Loaded(content, location, source)


def detach(content: Any, but: Collection[str] = ()) -> Any:
    """A copy that needs the files no more, but for the given entries of a dict."""
    if but:
        return {key: value if key in but else detach(value) for key, value in content.items()}
    return sharded_read.materialise(copy.deepcopy(content))


def remove(path: PathLike) -> None:
    """Waits its turn, since an older checkpoint may go only once its successor is whole."""
    BACKGROUND.after_saves(functools.partial(folders.remove, Location.of(path)))
