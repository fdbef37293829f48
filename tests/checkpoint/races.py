"""Lets two jobs use one path at once, on a local disk and on S3.

`python -m tests.checkpoint.races` makes 5,000 local loads and 200 from S3 while another job
overwrites the checkpoint without a pause. Then two jobs save to one path at the same moment, 40
times in each way.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import logging
import os
import random
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

import shardq8
from shardq8._text import format_table
from shardq8.checkpoint import save
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.cli import main as command
from tests import ranks
from tests.checkpoint import s3
from tests.checkpoint.common import sharded_run, snapshot
from tests.models import assert_identical

VERSIONS = (1, 2, 3)
"""A checkpoint's number of steps, which is also in its `extra`."""
LOCAL_WAYS = ("single", "sharded", "alternating", "link")
S3_WAYS = ("single", "sharded")


def cases(folder, s3_folder):
    """Pairs of a path and the way in which it is overwritten."""
    local = [(f"{folder}/{way}/last.ckpt", way) for way in LOCAL_WAYS]
    return local + [(f"{s3_folder}/{way}/last.ckpt", way) for way in S3_WAYS]


def _own_job(*jobs):
    s3.connect()
    logging.getLogger("shardq8").setLevel(logging.ERROR)
    groups = [dist.new_group(job) for job in jobs]
    number = next(n for n, job in enumerate(jobs) if dist.get_rank() in job)
    return number, groups[number]


def _layout(way, turn):
    return way if way in S3_WAYS else S3_WAYS[turn % 2]


def _overwrite(path, way, turn, runs):
    steps = VERSIONS[turn % len(VERSIONS)]
    extra = steps, "x" * (turn % 7 * 100)  # moves the tensors within the file
    if way != "link":
        shardq8.save(path, *runs[steps], _layout(way, turn), extra)
        return
    shardq8.save(f"{path}.{turn}", *runs[steps], _layout(way, turn), extra)
    folders.link(Location.of(f"{path}.{turn}"), Location.of(path))
    save.remove(f"{path}.{turn - 1}")


def _outcome(check, *arguments):
    try:
        return check(*arguments)
    except AssertionError:
        return "wrong"
    except (OSError, shardq8.CheckpointError) as error:
        print(repr(error))
        return "failed"


def _load(path, live, expected, group):
    steps, _ = shardq8.load(path, *live)
    everyones = [None] * group.size()
    dist.all_gather_object(everyones, steps, group)
    assert set(everyones) == {steps}
    assert_identical(snapshot(*live), expected[steps])
    return f"version {steps}"


def _command(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        if command(arguments):
            raise OSError(errors.getvalue())
    return output.getvalue()


def _inspect_and_convert(path, copy, live, expected, group):
    assert json.loads(_command("inspect", path, "--json"))["step"] in VERSIONS
    _command("convert", path, copy, "--to", "single", "--force")
    return _load(copy, live, expected, group)


def _beside_a_writer(all_cases, loads, scratch):
    job, group = _own_job([0, 1], [2])
    alone = [dist.new_group([rank]) for rank in range(3)][dist.get_rank()]
    runs = {steps: sharded_run(steps, process_group=group) for steps in VERSIONS}
    expected = {steps: snapshot(*run) for steps, run in runs.items()}
    whole = {steps: snapshot(*sharded_run(steps, process_group=alone)) for steps in VERSIONS}
    live, live_alone = (sharded_run(seed=1, process_group=each) for each in (group, alone))
    results = []
    for number, ((path, way), count) in enumerate(zip(all_cases, loads, strict=True)):
        outcomes, done = collections.defaultdict(list), scratch / f"done{number}"
        if job == 1:
            _overwrite(path, way, 0, runs)
        dist.barrier()
        for turn in itertools.count(1) if job == 1 else ():
            _overwrite(path, way, turn, runs)
            outcomes["saves"].append(turn)
            if done.exists():
                break
        for turn in range(count if job == 0 else 0):
            outcomes["loads"].append(_outcome(_load, path, live, expected, group))
            if turn % 10 == 0:
                arguments = path, f"{scratch}/copy{dist.get_rank()}", live_alone, whole, alone
                outcomes["commands"].append(_outcome(_inspect_and_convert, *arguments))
        if job == 0:
            dist.barrier(group)
            done.touch()
        results.append(outcomes)
    return results


def loads_beside_a_writer(all_cases, loads, scratch, timeout=120):
    """For each case, the outcomes of its `loads` and of the commands, and the number of saves."""
    results = ranks.run(_beside_a_writer, 3, all_cases, loads, scratch, timeout=timeout)
    return [
        (
            [
                "wrong" if "wrong" in pair else pair[0]
                for pair in zip(first["loads"], second["loads"], strict=True)
            ],
            first["commands"] + second["commands"],
            len(writer["saves"]),
        )
        for first, second, writer in zip(*results, strict=True)
    ]


def _two_writers(all_cases, rounds):
    job, group = _own_job([0, 1], [2, 3])
    runs = {steps: sharded_run(steps, process_group=group) for steps in (1, 2)}
    expected = {steps: snapshot(*run) for steps, run in runs.items()}
    live, chance, results = sharded_run(seed=1, process_group=group), random.Random(job), []
    for path, way in all_cases:
        results.append([])
        for turn in range(rounds):
            target = f"{path}.{turn // 4}"  # every fourth round is the first save to its name
            dist.barrier()
            time.sleep(chance.random() * 0.01)
            try:
                shardq8.save(target, *runs[job + 1], _layout(way, turn + job), (job + 1, ""))
                saved = True
            except OSError:
                saved = False
            dist.barrier()
            results[-1].append((saved, _outcome(_load, target, live, expected, group)))
    return results


def saves_at_the_same_moment(all_cases, rounds, timeout=120):
    """For each case and round, how many jobs succeeded, and whether one of theirs is there."""
    first, _, second, _ = ranks.run(_two_writers, 4, all_cases, rounds, timeout=timeout)
    return [
        [
            (a + b, found in ["version 1"] * a + ["version 2"] * b)
            for (a, found), (b, _) in zip(*jobs, strict=True)
        ]
        for jobs in zip(first, second, strict=True)
    ]


def _label(path, way):
    return f"{way}, {'S3' if path.startswith(s3.BUCKET) else 'local'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=5000)
    parser.add_argument("--s3-loads", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--dir", help="a folder on the file system to try")
    arguments = parser.parse_args()
    with s3.serving(), tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
        every = cases(os.path.abspath(scratch), f"{s3.BUCKET}/races")
        rows = [["beside a writer", "saves", "loads", "inspect and convert", "wrong", "failed"]]
        totals = (arguments.loads, LOCAL_WAYS), (arguments.s3_loads, S3_WAYS)
        each, faults = [-(-total // len(ways)) for total, ways in totals for _ in ways], 0
        results = loads_beside_a_writer(every, each, Path(scratch), 7200)
        for case, (loads, commands, saves) in zip(every, results, strict=True):
            bad = [(loads + commands).count(outcome) for outcome in ("wrong", "failed")]
            rows.append([_label(*case), saves, len(loads), len(commands), *bad])
            faults += sum(bad)
        print(format_table(rows), end="\n\n", flush=True)

        every = [case for case in cases(f"{scratch}/two", f"{s3.BUCKET}/two") if case[1] != "link"]
        rows = [["two writers", "rounds", "both succeeded", "one did", "did not load"]]
        results = saves_at_the_same_moment(every, arguments.rounds, 7200)
        for case, rounds in zip(every, results, strict=True):
            successes, bad = [count for count, _ in rounds], sum(not good for _, good in rounds)
            rows.append([_label(*case), len(rounds), successes.count(2), successes.count(1), bad])
            faults += bad
        print(format_table(rows))
    return int(faults > 0)


if __name__ == "__main__":
    from tests.checkpoint import races  # under this name the ranks can import its functions

    raise SystemExit(races.main())
