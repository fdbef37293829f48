"""Removes what killed saves left, and the files of a sharded checkpoint that was overwritten.

Other jobs may be saving to the same place meanwhile. Nothing here makes a save fail: what cannot
be removed now is left for the next one.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import IO

from shardq8.checkpoint.store import atomic, folders, uploads
from shardq8.checkpoint.store.location import Location


def clear_around(target: Location) -> None:
    """Makes room for a save: in its folder, and in the checkpoints there that a kill hit."""
    clear_inside(target, saving=True)
    with contextlib.suppress(OSError):
        for claim, its_target in atomic.abandoned(target.parent, target.name):
            # Until then the claim is what tells later saves to look inside.
            uploads.abort_stale(target.parent, functools.partial(atomic.is_for, claim))
            if its_target is None or clear_inside(its_target):
                with contextlib.suppress(OSError):
                    atomic.discard(claim) if claim.is_local else claim.delete()
        atomic.remove_unclaimed_spares(target.parent)


def clear_inside(folder: Location, saving: bool = False) -> bool:
    """Returns whether no save, live or killed, has files there any more."""
    try:
        if folder.is_link() or not folder.is_folder():
            return True
        for claim, _ in atomic.abandoned(folder, folders.MANIFEST if saving else None):
            uploads.abort_stale(folder, folders.is_data_file)
            claim.delete()
        # In this order. A save claims its tag before it writes, and its manifest is in place
        # before the claim is gone. So a tag that is in neither place will never be needed.
        tags = {name: tag for name in folder.names() if (tag := folders.tag_of(name))}
        claimed = atomic.claimed_tags(folder)
        needed = claimed | folders.committed_tags(folder)
        folder.delete_files([name for name, tag in tags.items() if tag not in needed])
    except OSError:
        return False
    return not claimed


@contextlib.contextmanager
def replacing_with_file(target: Location) -> Iterator[IO[bytes]]:
    """Yields a file to write, which takes the target's place if the block succeeds."""
    target.parent.make_folder()
    folders.require_replaceable(target)
    clear_around(target)
    with atomic.claiming(target) as draft:
        if target.is_on_s3:
            with uploads.committed_at_end(target) as file:
                yield file
            return
        with draft.create() as file:
            draft.take_permissions()
            yield file
        draft.publish()
