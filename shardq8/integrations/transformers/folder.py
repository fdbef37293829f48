"""The folders that a Trainer and an Accelerator save. This imports neither."""

import contextlib
import json
import os
import re
from pathlib import Path

from shardq8.checkpoint.store.location import Location

OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"
TRAINER_STATE = "trainer_state.json"
"""The Trainer writes it last, so a folder without it is from a save that did not finish."""

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


def at(path: str | Path) -> Location:
    """Both libraries give their paths to `open`, to which `~` is an ordinary name."""
    return Location.of(Path(path).absolute())


def accelerates_optimizer(index: int) -> str:
    return f"optimizer_{index}.bin" if index else "optimizer.bin"


def is_checkpoint(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def is_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def checkpoints(output_dir: Location) -> list[str]:
    """Their names, newest first."""
    names = output_dir.names() if output_dir.is_folder() else []
    steps = {name: int(found[1]) for name in names if (found := _CHECKPOINT.fullmatch(name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def finished_step(checkpoint: Location) -> int | None:
    """The Trainer's step, or None if its save did not finish."""
    try:
        return int(json.loads((checkpoint / TRAINER_STATE).read())["global_step"])
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):  # it is damaged
        return None


def sync(saved: Path) -> None:
    """Both libraries leave their files in the page cache, which a power cut would lose."""
    for path in (*saved.rglob("*"), saved, saved.parent):
        with contextlib.suppress(OSError):  # some file systems cannot, and do not need to
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def discard(saved: Path, last_file: str) -> None:
    """The file that marks it as finished goes first, in case this is killed halfway."""
    if not saved.is_symlink():
        (saved / last_file).unlink(missing_ok=True)
    at(saved).delete()
