"""Mends how the Trainer picks the checkpoint for `ckpt_path="last"`, and under SLURM."""

import os
import posixpath
import re

from shardq8._text import printable
from shardq8.checkpoint import folders
from shardq8.checkpoint.storage import Location, PathLike
from shardq8.comm.group import Group


def last_checkpoints_at_url(url: str, stem: str, suffix: str) -> set[str]:
    """As Lightning finds them in a local folder. At a URL it drops the protocol, and finds none.

    It then asks each for its time, which a remote folder does not have. So the manifest stands for
    a sharded checkpoint. A folder without one is a first save that was killed.
    """
    folder, found = Location.of(url), set()
    folder.refresh()
    folder.require_bucket()
    for name in folder.names() if folder.is_folder() else ():
        if re.match(stem, name) and name.endswith(suffix):
            parts = [name, folders.MANIFEST] if (folder / name).is_folder() else [name]
            if (folder / posixpath.join(*parts)).is_file():
                found.add(posixpath.join(url, *parts))
    return found


def agreed_path(own: PathLike | None, group: Group) -> PathLike | None:
    """Each rank has searched by itself, and one that found nothing would not join in the load."""
    with group.together():
        text = os.fspath(own) if own else ""
        if text.endswith(f"/{folders.MANIFEST}") and folders.is_part(Location.of(text)):
            own = posixpath.dirname(text)
    first = group.rank_zeros(own)
    with group.together():
        if own and not first:
            raise FileNotFoundError(
                f"Rank {group.rank} found the checkpoint {printable(own)}, and rank 0 found none. "
                "Copy it to where rank 0 can see it, or remove it to start afresh."
            )
    return own or first
