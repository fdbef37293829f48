"""Mends how the Trainer picks the checkpoint for `ckpt_path="last"`, and under SLURM."""

import functools
import os
import posixpath
import re
import warnings
from typing import Any

from shardq8._text import printable
from shardq8.checkpoint.background import BACKGROUND
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location, PathLike
from shardq8.comm.group import Group

_REQUEUED = re.compile(r"(.*://.*/hpc_ckpt_)(\d{1,6})\.ckpt")


def last_checkpoints_at_url(path: PathLike, stem: str, suffix: str) -> set[str] | None:
    """Lists the candidates for "last" at a URL, where Lightning finds none. Returns None if local.

    Lightning asks each for its time, which a remote folder does not have. So the manifest stands
    for a sharded checkpoint. A folder without one is a first save that was killed.
    """
    folder, url, found = Location.of(path), str(path), set()
    if folder.is_local:
        return None
    folder.refresh()
    folder.require_bucket()
    for name in folder.names() if folder.is_folder() else ():
        if re.match(stem, name) and name.endswith(suffix):
            parts = [name, folders.MANIFEST] if (folder / name).is_folder() else [name]
            if (folder / posixpath.join(*parts)).is_file():
                found.add(posixpath.join(url, *parts))
    return found


def link(trainer: Any, path: str, link_path: str) -> None:
    """Moves the link in one step, once the checkpoint that it is to point at is whole."""
    source, target = Location.of(path), Location.of(link_path)
    if trainer.is_global_zero and source != target:
        BACKGROUND.after_saves(functools.partial(folders.link, source, target))
    trainer.strategy.barrier()


def _whole_requeue_checkpoint(path: str) -> str | None:
    """Goes back from SLURM's checkpoint with the highest number to one whose save finished."""
    found = _REQUEUED.fullmatch(path)
    assert found is not None
    folder = Location.of(path)
    folder.refresh()
    if not folder.is_folder() or (folder / folders.MANIFEST).is_file():
        return path
    warnings.warn(f"Passing over {printable(path)}, whose save did not finish.", stacklevel=1)
    for number in reversed(range(int(found[2]))):
        earlier = f"{found[1]}{number}.ckpt"
        if Location.of(earlier).is_file() or Location.of(earlier).is_folder():
            return _whole_requeue_checkpoint(earlier)
    return None


def agreed_path(own: PathLike | None, group: Group) -> PathLike | None:
    """Gives rank 0's checkpoint to a rank that found none, and so would not join in the load."""
    with group.together():
        text = os.fspath(own) if own else ""
        if text.endswith(f"/{folders.MANIFEST}") and folders.is_part(Location.of(text)):
            own = posixpath.dirname(text)
        elif _REQUEUED.fullmatch(text):
            own = _whole_requeue_checkpoint(text)
    first = group.rank_zeros(own)
    with group.together():
        if own and not first:
            raise FileNotFoundError(
                f"Rank {group.rank} found the checkpoint {printable(own)}, and rank 0 found none. "
                "Copy it to where rank 0 can see it, or remove it to start afresh."
            )
    return own or first
