"""Keeps the folders that a Trainer and an Accelerator save safe from a kill.

Left to themselves, both overwrite a folder in place, resume from the newest one, and remove old
ones, whether or not a save has finished. Here they follow the rule of our own folders: a save
counts only while its last file is there, and an older one stays whole until then.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from shardq8._log import log
from shardq8._text import printable
from shardq8.checkpoint.store import atomic
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group

OPTIMIZER, SCHEDULER, TRAINER_STATE = "optimizer.pt", "scheduler.pt", "trainer_state.json"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_NUMBERED = re.compile(r"checkpoint_(\d+)")
_ASIDE = "replaced-"  # the Trainer looks only at names that start with "checkpoint-"
_DRAFT, _READY = ".shardq8-saving", ".shardq8-saved"


def at(path: str | Path) -> Location:
    """Reads a path as both libraries do: `~` is an ordinary name."""
    return Location.of(Path(path).absolute())


def accelerates_optimizer(index: int) -> str:
    return f"optimizer_{index}.bin" if index else "optimizer.bin"


def finished_step(checkpoint: Location) -> int | None:
    """Returns the step in the Trainer's last file, or None if that is missing or damaged."""
    try:
        return int(json.loads((checkpoint / TRAINER_STATE).read())["global_step"])
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def is_finished(checkpoint: Path) -> bool:
    return finished_step(at(checkpoint)) is not None


def _has_optimizer(saved: Path) -> bool:
    """Says whether an Accelerator's save has finished: its first optimizer is written last."""
    return (saved / accelerates_optimizer(0)).is_file()


def newest_first(parent: Location, pattern: re.Pattern[str] = CHECKPOINT) -> list[str]:
    names = parent.names() if parent.is_folder() else []
    numbers = {name: int(found[1]) for name in names if (found := pattern.fullmatch(name))}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def sync(saved: Path) -> None:
    """Flushes a save that its library has left in the page cache, where a power cut loses it."""
    for path in (*saved.rglob("*"), saved, saved.parent):
        at(path).sync()


def _discard(saved: Path) -> None:
    """Removes a save, its last file first. A mounted bucket may be unable to rename a folder."""
    for name in () if saved.is_symlink() else (TRAINER_STATE, accelerates_optimizer(0)):
        (saved / name).unlink(missing_ok=True)
    at(saved).delete()


def _keep(room: int, saves: Iterable[Path], is_whole: Callable[[Path], bool]) -> None:
    """Keeps the first `room` of the saves that are whole, and removes all the others."""
    for each in saves:
        if room > 0 and is_whole(each):
            room -= 1
        else:
            _discard(each)


# The Trainer chooses where it writes, so a checkpoint that it would overwrite is moved aside.


def make_way(checkpoint: Path) -> None:
    """Frees a checkpoint's name. If it is a finished one, it waits beside until `settle`."""
    settle(checkpoint.parent)
    if is_finished(checkpoint):
        checkpoint.rename(checkpoint.with_name(_ASIDE + checkpoint.name))
    _discard(checkpoint)


def settle(output_dir: Path) -> None:
    """Puts back what `make_way` moved, unless its successor has been finished."""
    for name in newest_first(at(output_dir), re.compile(_ASIDE + CHECKPOINT.pattern)):
        aside, checkpoint = output_dir / name, output_dir / name.removeprefix(_ASIDE)
        if is_finished(aside) and not is_finished(checkpoint):
            _discard(checkpoint)
            aside.rename(checkpoint)
        _discard(aside)


def rotate(newest: Path, limit: int, best: str | None) -> None:
    """Applies `save_total_limit` as the Trainer does, but never counts an unfinished folder."""
    from transformers.trainer_utils import sort_checkpoints

    oldest_first = map(Path, sort_checkpoints(str(newest.parent), use_mtime=True))
    found = [each for each in oldest_first if CHECKPOINT.fullmatch(each.name)]
    protected = {newest.resolve(), Path(best or newest).resolve()}
    others = [each for each in reversed(found) if each.resolve() not in protected]
    _keep(limit - (len(found) - len(others)), others, is_finished)


def newest_checkpoint(output_dir: Path) -> Path:
    for checkpoint in (output_dir / name for name in newest_first(at(output_dir))):
        if is_finished(checkpoint):
            return checkpoint
        log.warning("shardq8 passes over %s, whose save did not finish.", printable(checkpoint))
    raise ValueError(
        f"There is no finished checkpoint in {printable(output_dir)}. To start afresh, leave "
        "resume_from_checkpoint out."
    )


# An Accelerator writes where we tell it to. These functions are collectives.


@contextlib.contextmanager
def named(target: Path, group: Group, leads_node: bool) -> Iterator[Path]:
    """Yields where to save. Over an earlier save that is a subfolder, whose files then move up.

    The folders cannot simply be swapped, since the user's may hold other things.
    """
    finish(target, group, leads_node)
    _on_each_disk(group, leads_node, at(target / _DRAFT).delete)
    if not group.rank_zeros(_has_optimizer(target)):
        yield target
        return
    yield target / _DRAFT

    def mark_as_ready() -> None:
        if (target / _DRAFT).is_dir():
            (target / _DRAFT).rename(target / _READY)

    _on_each_disk(group, leads_node, mark_as_ready)
    finish(target, group, leads_node)


def finish(target: Path, group: Group, leads_node: bool) -> None:
    """Moves the files of a finished draft into place, or those that a kill left behind."""
    _on_each_disk(group, leads_node, lambda: atomic.move_in(at(target / _READY), at(target)))


def _on_each_disk(group: Group, leads_node: bool, action: Callable[[], None]) -> None:
    """Rank 0 acts first, which leaves the other nodes nothing to do if they share its disk."""
    for is_turn in (group.rank == 0, leads_node and group.rank != 0):
        with group.together():
            if is_turn:
                action()


@contextlib.contextmanager
def numbered(project: Any, group: Group) -> Iterator[None]:
    """Surrounds a save with `automatic_checkpoint_naming`, and removes older ones only after it."""
    target = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    with group.together():
        if group.rank == 0 and not _has_optimizer(target):
            _discard(target)  # Accelerate would refuse to save there
    limit, project.total_limit = project.total_limit, None
    try:
        yield
    finally:
        project.total_limit = limit
    with group.together():
        if group.rank == 0 and limit is not None:
            others = [each for each in _numbered_saves(project) if each != target]
            # Without an optimizer no save has a last file, so all count as finished.
            _keep(limit - 1, others, _has_optimizer if _has_optimizer(target) else Path.is_dir)


def newest_numbered(project: Any, group: Group) -> str | None:
    """Returns the newest finished save, or None to leave the choice to Accelerate."""
    with group.together():
        finished = filter(_has_optimizer, _numbered_saves(project) if group.rank == 0 else ())
        found = next((str(each.absolute()) for each in finished), None)
    return group.rank_zeros(found)


def _numbered_saves(project: Any) -> list[Path]:
    parent = Path(project.project_dir, "checkpoints")
    return [parent / name for name in newest_first(at(parent), _NUMBERED)]
