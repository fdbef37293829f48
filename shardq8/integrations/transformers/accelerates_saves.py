"""Keeps an Accelerator's finished saves safe from one that is killed. Each is a collective."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardq8.comm.group import Group
from shardq8.integrations.transformers import folder

_LAST_FILE = folder.accelerates_optimizer(0)
_DRAFT, _READY = ".shardq8-saving", ".shardq8-saved"


@contextlib.contextmanager
def named(target: Path, group: Group, leads_node: bool) -> Iterator[Path]:
    """Yields where to save. Over an earlier save that is a subfolder, whose files then move up.

    The folders cannot simply be swapped, since the user's may hold other things.
    """
    finish(target, group, leads_node)
    with group.together():
        if leads_node:
            with contextlib.suppress(OSError):  # a node that shares the disk may be at it too
                folder.at(target / _DRAFT).delete()
    if not group.rank_zeros(_is_finished(target)):
        yield target
        return
    yield target / _DRAFT
    for is_turn in _turns(group, leads_node):
        with group.together():
            if is_turn and (target / _DRAFT).is_dir():
                (target / _DRAFT).rename(target / _READY)
    finish(target, group, leads_node)


def finish(target: Path, group: Group, leads_node: bool) -> None:
    """Moves the files of a finished draft into place, or those that a kill left behind."""
    ready = target / _READY
    for is_turn in _turns(group, leads_node):
        with group.together():
            if is_turn and ready.is_dir():
                for path in [each for each in ready.rglob("*") if not each.is_dir()]:
                    final = target / path.relative_to(ready)
                    final.parent.mkdir(parents=True, exist_ok=True)
                    path.replace(final)
                folder.at(target).sync()
                folder.at(ready).delete()


def _turns(group: Group, leads_node: bool) -> tuple[bool, bool]:
    """Rank 0 goes first, which leaves the other nodes nothing to do if they share its disk."""
    return group.rank == 0, leads_node and group.rank != 0


@contextlib.contextmanager
def numbered(project: Any, group: Group) -> Iterator[None]:
    """Around a save with `automatic_checkpoint_naming`. Older ones go only after it."""
    target = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    with group.together():
        if group.rank == 0 and not _is_finished(target):
            folder.discard(target, _LAST_FILE)  # Accelerate would refuse to save there
    limit, project.total_limit = project.total_limit, None
    try:
        yield
    finally:
        project.total_limit = limit
    with group.together():
        if group.rank == 0 and limit is not None:
            others = [each for each in _newest_first(project) if each != target]
            # Without an optimizer no save has a last file, so all count as finished.
            whole = list(filter(_is_finished, others)) if _is_finished(target) else others
            for each in others:
                if each not in whole[: max(limit - 1, 0)]:
                    folder.discard(each, _LAST_FILE)


def newest(project: Any, group: Group) -> str | None:
    """None leaves the choice to Accelerate."""
    with group.together():
        finished = filter(_is_finished, _newest_first(project) if group.rank == 0 else ())
        found = next((str(each.absolute()) for each in finished), None)
    return group.rank_zeros(found)


def _newest_first(project: Any) -> list[Path]:
    paths = Path(project.project_dir, "checkpoints").glob("checkpoint_*")
    numbers = {p: int(m[1]) for p in paths if (m := re.fullmatch(r"checkpoint_(\d+)", p.name))}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def _is_finished(saved: Path) -> bool:
    return (saved / _LAST_FILE).is_file()
