"""Kills a rank at a chosen line of a save, and checks what the path holds afterwards.

Run `python -m tests.checkpoint.kills` for 100 kills at random points.
"""

import argparse
import collections
import contextlib
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import torch.distributed as dist

import shardq8
from tests import ranks
from tests.checkpoint.common import sharded_run, snapshot
from tests.models import assert_identical

_WATCHED = (
    "location.py",
    "atomic.py",
    "folders.py",
    "sealed.py",
    "single.py",
    "sharded_write.py",
    "safetensors.py",
)
CASES = [
    (old, new) for old in (None, "single", "sharded") for new in ("single", "sharded", "background")
]


def _save(path, layout, victim, point):
    """Returns the lines that ran, unless it dies at the `point`-th of them."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(_WATCHED):
            return None
        if event == "line":
            if len(lines) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            lines.append((frame.f_code.co_name, frame.f_lineno))
        return trace

    logging.getLogger("shardq8").setLevel(logging.WARNING)
    run = sharded_run(2)
    if dist.get_rank() == victim:
        sys.settrace(trace)
        threading.settrace(trace)
    with contextlib.suppress(RuntimeError if point is not None else ()):  # a peer has died
        if layout == "background":
            shardq8.save(path, *run, "sharded", 2, background=True).result()
        else:
            shardq8.save(path, *run, layout, 2)
    sys.settrace(None)
    return lines


def _prepare(folder, old):
    shutil.rmtree(folder, ignore_errors=True)
    if old:
        shardq8.save(folder / "last.ckpt", *sharded_run(1), old, 1)
    return folder / "last.ckpt"


def lines_of_a_save(folder, old, new, victim):
    return ranks.run(_save, 2, _prepare(folder, old), new, victim, None)[victim]


def kill(folder, old, new, victim, point):
    """Returns "old" or "new". Anything else at the path raises."""
    path = _prepare(folder, old)
    results = ranks.run(_save, 2, path, new, victim, point, may_die=True)
    assert results[victim] is None, "the rank was not killed"
    outcome = "old"
    if old or path.exists():
        found = sharded_run(seed=1)
        steps = shardq8.load(path, *found)
        assert_identical(snapshot(*found), snapshot(*sharded_run(steps)))
        outcome = {1: "old", 2: "new"}[steps]
    # The next save works, and clears away what the killed one left.
    shardq8.save(path, *sharded_run(1), "sharded")
    assert len(list(folder.rglob("*"))) == 4, list(folder.rglob("*"))
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", help="a folder on the file system to try")
    arguments = parser.parse_args()
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    chance, outcomes, known = random.Random(arguments.seed), collections.Counter(), {}
    with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
        for _ in range(arguments.kills):
            case = (Path(scratch, "run"), *chance.choice(CASES), chance.choice([0, 0, 1]))
            lines = known[case] = known.get(case) or lines_of_a_save(*case)
            # By source line first, or loops over tensors would draw nearly every kill.
            line = chance.choice(sorted(set(lines)))
            point = chance.choice([index for index, each in enumerate(lines) if each == line])
            outcomes[kill(*case, point)] += 1
    print(f"{arguments.kills} kills left what was there before {outcomes['old']} times,", end=" ")
    print(f"and the whole new checkpoint {outcomes['new']} times.")


if __name__ == "__main__":
    from tests.checkpoint import kills  # under this name the ranks can import `_save`

    kills.main()
