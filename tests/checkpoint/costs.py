"""Counts what a load asks of the storage and of the other ranks.

Run `python -m tests.checkpoint.costs` for the table.
"""

import builtins
import contextlib
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import shardq8
from shardq8._text import format_table
from shardq8.checkpoint import reading
from shardq8.comm.group import Group
from tests import ranks
from tests.checkpoint import s3
from tests.checkpoint.common import snapshot
from tests.checkpoint.recut import recut
from tests.models import assert_identical, train


def _run(tensors, elements, steps):
    module = nn.ParameterList(torch.randn(elements) for _ in range(tensors))
    run = shardq8.shard(module, shardq8.AdamW8bit(module.parameters(), min_8bit_size=0))
    train(*run, steps)
    return run


def _resume(path, saved, loaded, while_loading):
    with while_loading as counted:
        shardq8.load(path, *loaded)
    for run in (saved, loaded):
        train(*run, 1, first=1)
    assert_identical(snapshot(*loaded), snapshot(*saved))
    return counted


def _through_s3(folder, elements):
    for layout in ("single", "sharded"):
        s3.connect()
        saved, path = _run(100, elements, 1), f"{folder}/{layout}"
        shardq8.save(path, *saved, layout)
        s3.connect(f"{layout}{dist.get_rank()}")
        _resume(path, saved, _run(100, elements, 0), contextlib.nullcontext())


def on_s3(requests, folder, elements=33_000):
    """By layout, for 100 tensors on 2 ranks: a rank's most GETs, all bytes read, bytes stored."""
    ranks.run(_through_s3, 2, folder, elements)
    counts, fs = {}, s3.connect()
    fs.invalidate_cache()
    for layout in ("single", "sharded"):
        gets = [each for each in requests if each.method == "GET" and each.user[:-1] == layout]
        most = max(sum(each.user == f"{layout}{rank}" for each in gets) for rank in range(2))
        read = sum(each.size for each in gets if each.path.startswith(folder.removeprefix("s3:/")))
        counts[layout] = most, read, fs.du(f"{folder}/{layout}")
    return counts


@contextlib.contextmanager
def _counting(*functions):
    calls = []

    def noting(function):
        return lambda *args, **kwargs: (calls.append(args), function(*args, **kwargs))[1]

    with contextlib.ExitStack() as stack:
        for owner, name in functions:
            stack.enter_context(mock.patch.object(owner, name, noting(getattr(owner, name))))
        yield calls


def _many_tensors(path, tensors):
    saved = _run(tensors, 300, 1)
    shardq8.save(path, *saved, "sharded")
    counting = _counting((builtins, "open"), (os, "open"), (dist, "broadcast"))
    calls = _resume(path, saved, _run(tensors, 300, 0), counting)
    broadcasts = sum(isinstance(args[0], torch.Tensor) for args in calls)
    return len(calls) - broadcasts, broadcasts


def with_many_tensors(folder, tensors=10_000):
    """A rank's most calls of `open`, and its broadcasts of tensors, in a sharded load on 2."""
    results = ranks.run(_many_tensors, 2, folder / "many", tensors, timeout=600)
    return tuple(map(max, zip(*results, strict=True)))


class _OneOfMany(Group):
    """Plays one rank. All others answer as it does, and rank 0 as it did when it was played."""

    def __init__(self, rank, size, from_rank_zero):
        super().__init__(alone=True)
        self.rank, self.size, self.gathered, self.sent = rank, size, 0, []
        self._from_rank_zero = iter(from_rank_zero)

    def everyones(self, value):
        self.gathered += self.size * len(pickle.dumps(value))
        return [value] * self.size

    @contextlib.contextmanager
    def together(self):
        yield  # one number is all-reduced

    def rank_zeros(self, value):
        self.sent.append(next(self._from_rank_zero) if self.rank else value)
        self.gathered += len(pickle.dumps(self.sent[-1]))
        return self.sent[-1]

    def broadcast(self, tensor, source=0):
        if source == 0:
            self.sent.append(next(self._from_rank_zero) if self.rank else tensor.clone())
            if self.rank:
                tensor.copy_(self.sent[-1])


def among_many_ranks(folder, size=1024):
    """A rank's most bytes of gathered objects and calls of `stat`, and the manifest's size."""
    path = folder / "wide"
    shardq8.save(path, *_run(1, size * 256, 1), "sharded")
    recut(path, size, lambda count: [(count * rank // size, rank) for rank in range(size)])
    counts, from_rank_zero = [], []
    for rank in (0, size - 1):
        group = _OneOfMany(rank, size, from_rank_zero)
        with _counting((os, "stat"), (os, "lstat"), (os, "fstat")) as calls:
            reading.read(path, group)
        counts.append((group.gathered, len(calls)))
        from_rank_zero = group.sent
    return *map(max, zip(*counts, strict=True)), (path / "manifest.json").stat().st_size


def main():
    rows = []
    with s3.serving() as requests, tempfile.TemporaryDirectory() as folder:
        for layout, (gets, read, stored) in on_s3(requests, f"{s3.BUCKET}/costs").items():
            cost = f"{gets} GETs a rank; the job reads {read:,} of {stored:,} bytes"
            rows.append([f"{layout}, 100 tensors, 2 ranks, S3", cost])
        opens, broadcasts = with_many_tensors(Path(folder))
        cost = f"{opens} opens and {broadcasts} broadcasts a rank"
        rows.append(["sharded, 10,000 tensors, 2 ranks", cost])
        gathered, stats, manifest = among_many_ranks(Path(folder))
        cost = f"{gathered:,} B of objects and {stats} stats a rank; a manifest of {manifest:,} B"
        rows.append(["sharded, 1,024 simulated ranks", cost])
    print(format_table(rows, text_columns=2))


if __name__ == "__main__":
    from tests.checkpoint import costs  # under this name the ranks can import its functions

    costs.main()
