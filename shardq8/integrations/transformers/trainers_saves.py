"""Keeps a Trainer's finished checkpoints safe from a save that is killed.

Left to itself, the Trainer overwrites a folder in place, resumes from the newest folder, and counts
every folder towards `save_total_limit`, all whether or not its save finished.
"""

from pathlib import Path

from transformers.trainer_utils import sort_checkpoints

from shardq8._log import log
from shardq8._text import printable
from shardq8.integrations.transformers import folder

_ASIDE = "replaced-"  # the Trainer looks only at names that start with "checkpoint-"


def is_finished(checkpoint: Path) -> bool:
    return folder.finished_step(folder.at(checkpoint)) is not None


def make_way(checkpoint: Path) -> None:
    """A finished checkpoint of the same name waits under another until `settle`."""
    settle(checkpoint.parent)
    if is_finished(checkpoint):
        checkpoint.rename(checkpoint.with_name(_ASIDE + checkpoint.name))
    else:
        folder.discard(checkpoint, folder.TRAINER_STATE)


def settle(output_dir: Path) -> None:
    """Puts back what `make_way` moved, unless its successor has been finished."""
    for aside in list(output_dir.glob(f"{_ASIDE}checkpoint-*")):
        checkpoint = aside.with_name(aside.name.removeprefix(_ASIDE))
        if not folder.is_checkpoint(checkpoint.name):
            continue
        if is_finished(aside) and not is_finished(checkpoint):
            folder.discard(checkpoint, folder.TRAINER_STATE)
            aside.rename(checkpoint)
        else:
            folder.discard(aside, folder.TRAINER_STATE)


def rotate(newest: Path, limit: int, best: str | None) -> None:
    """As the Trainer does, but unfinished folders go first."""
    oldest_first = map(Path, sort_checkpoints(str(newest.parent), use_mtime=True))
    found = [each for each in oldest_first if folder.is_checkpoint(each.name)]
    protected = {newest.resolve(), Path(best or newest).resolve()}
    others = [each for each in found if each.resolve() not in protected]
    room = max(limit - (len(found) - len(others)), 0)
    kept = [each for each in reversed(others) if is_finished(each)][:room]
    for each in others:
        if each not in kept:
            folder.discard(each, folder.TRAINER_STATE)


def newest(output_dir: Path) -> Path:
    for name in folder.checkpoints(folder.at(output_dir)):
        if is_finished(output_dir / name):
            return output_dir / name
        passed = printable(output_dir / name)
        log.warning("shardq8 passes over %s, whose save did not finish.", passed)
    raise ValueError(
        f"There is no finished checkpoint in {printable(output_dir)}. To start afresh, leave "
        "resume_from_checkpoint out."
    )
