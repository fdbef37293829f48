"""Another job uses the same path."""

import contextlib
import errno
import itertools
import logging
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from shardq8.checkpoint import reading
from shardq8.checkpoint.format import sharded_read
from shardq8.checkpoint.store import reader
from shardq8.checkpoint.store.location import Location
from tests.checkpoint import races
from tests.checkpoint.common import both_layouts, sharded_run, snapshot
from tests.models import assert_identical, train

_BY_NAME = {"stat", "lstat", "open", "listdir", "mkdir", "rename", "replace", "unlink", "from_file"}


def _small_run(steps):
    module = nn.Linear(64, 64)
    run = module, shardq8.AdamW8bit(module.parameters())
    train(*run, steps)
    return run


@contextlib.contextmanager
def _interrupted(place, action):
    """Calls `action` before the file operation number `place`. Yields a list of the operations."""
    operations = []

    def watch(frame, event, function):
        caller = frame.f_back.f_code.co_filename if frame.f_back else ""
        is_local = event == "c_call" and function.__name__ in {*_BY_NAME, "flock"}
        is_remote = event == "call" and "fsspec" in frame.f_code.co_filename
        if is_local or (is_remote and "/checkpoint/store/" in caller):
            if len(operations) == place:
                action()
            operations.append(function)

    sys.setprofile(watch)
    try:
        yield operations
    finally:
        sys.setprofile(None)


@pytest.fixture
def _without_syncs():
    with mock.patch("os.fsync"):  # they take most of the time of a small save
        yield


@pytest.mark.usefixtures("_without_syncs")
@pytest.mark.parametrize(
    ("root", "old", "new"),
    [
        *itertools.product([""], ["single", "sharded"], ["single", "sharded"]),
        ("memory:/", "single", "single"),
        ("memory:/", "sharded", "sharded"),
    ],
)
def test_a_load_gets_one_whole_checkpoint_wherever_a_save_lands(root, old, new, tmp_path):
    path, runs = f"{root}{tmp_path}/last.ckpt", {n: _small_run(n) for n in (1, 2)}

    def load(place):
        shardq8.save(path, *runs[1], old, (1, ""))
        live = _small_run(0)
        with _interrupted(place, overwrite) as operations:
            steps, _ = shardq8.load(path, *live)
        assert_identical(snapshot(*live), snapshot(*runs[steps]), [place])
        return steps, len(operations)

    def overwrite():
        shardq8.save(path, *runs[2], new, (2, "x" * 200))

    assert 2 in {load(place)[0] for place in range(load(None)[1])}


@both_layouts
def test_state_is_loaded_whole_although_the_files_have_gone_by_then(layout, tmp_path):
    saved, live = sharded_run(1), sharded_run(seed=1)
    shardq8.save(tmp_path / "ckpt", *saved, layout)
    overwrite = mock.Mock(
        side_effect=lambda *_: shardq8.save(tmp_path / "ckpt", *sharded_run(2), layout)
    )
    live[1].register_load_state_dict_pre_hook(overwrite)
    shardq8.load(tmp_path / "ckpt", *live)
    assert overwrite.call_count == 1
    assert_identical(snapshot(*live), snapshot(*saved))


@pytest.mark.parametrize("sealed", [True, False])
def test_a_download_that_mixes_two_versions_starts_again(sealed, tmp_path):
    path, runs = Location.of(f"memory:/{tmp_path}/ckpt"), [_small_run(n) for n in (0, 1, 2)]

    def save(steps):
        if sealed:
            return shardq8.save(str(path), runs[steps][0])
        unchecked = mock.patch("torch.utils.serialization.config.save.compute_crc32", False)
        with unchecked, path.create() as file:
            return torch.save({"model": runs[steps][0].state_dict()}, file)

    def one_by_one(work, tasks):
        for task in tasks:
            yield work(task)
            if next(requests) == 1:
                save(2)

    save(1)
    requests = itertools.count()
    with mock.patch.multiple(reader, REQUEST_BYTES=4096, concurrently=one_by_one):
        shardq8.load(str(path), runs[0][0])
    assert_identical(runs[0][0].state_dict(), runs[2][0].state_dict())


def test_a_load_that_is_always_overtaken_says_so(tmp_path):
    run, read = _small_run(1), sharded_read.read
    shardq8.save(tmp_path / "ckpt", *run, "sharded")

    def too_late(*arguments):
        shardq8.save(tmp_path / "ckpt", *run, "sharded")
        return read(*arguments)

    with (
        mock.patch.object(reading, "ATTEMPTS", 3),
        mock.patch.object(sharded_read, "read", too_late),
        pytest.raises(shardq8.CheckpointError, match="another job replaced it during each of 3"),
    ):
        shardq8.load(tmp_path / "ckpt", *run)


@pytest.mark.usefixtures("_without_syncs")
@pytest.mark.parametrize(
    ("root", "old", "new", "locks"),
    [
        ("", "single", "single", True),
        ("", None, "sharded", True),
        ("", "sharded", "sharded", True),
        ("", "sharded", "sharded", False),
        ("", "single", "sharded", False),
        ("memory:/", "sharded", "sharded", False),
    ],
)
def test_two_saves_leave_one_of_their_checkpoints(root, old, new, locks, tmp_path):
    runs, folders = {n: _small_run(n) for n in (0, 1, 2)}, itertools.count()

    def race(place):
        folder, winners = f"{root}{tmp_path}/{next(folders)}", []

        def save(steps):
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                shardq8.save(f"{folder}/ckpt", *runs[steps], new, steps)
                winners.append(steps)

        if old:
            shardq8.save(f"{folder}/ckpt", *runs[0], old, 0)
        with _interrupted(place, lambda: save(2)) as operations:
            save(1)
        live = _small_run(0)
        steps = shardq8.load(f"{folder}/ckpt", *live)
        assert steps in winners, place
        assert_identical(snapshot(*live), snapshot(*runs[steps]))
        assert len(Location.of(folder).fs.find(folder)) == {"single": 1, "sharded": 3}[new], place
        return len(winners), len(operations)

    no_locks = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks here"))
    with contextlib.nullcontext() if locks else no_locks:
        successes = {race(place)[0] for place in range(race(None)[1])}
    # One fails if it loses the race for a new name, or if the other takes it for dead.
    assert successes == ({2} if old == new and (locks or root) else {1, 2})


def test_jobs_of_several_ranks_use_one_path_at_once(s3_folder, tmp_path):
    cases = [(f"{tmp_path}/last.ckpt", "alternating"), (f"{s3_folder}/last.ckpt", "sharded")]
    for loads, commands, saves in races.loads_beside_a_writer(cases, [10, 2], tmp_path):
        assert saves > 1
        assert not {"wrong", "failed"} & {*loads, *commands}
    cases[0] = cases[0][0], "sharded"
    for rounds in races.saves_at_the_same_moment(cases, 2):
        assert [loads for _, loads in rounds] == [True, True]


def _own_disks(folder):
    rank, saved = dist.get_rank(), sharded_run(2)
    for layout in ("single", "sharded"):
        shardq8.save(folder / "0" / layout, *saved, layout)
    shardq8.save(folder / "0" / "stale", *saved)
    shardq8.save(folder / "1" / "stale", *sharded_run(1))
    expected = snapshot(*sharded_run(3))
    os.chdir(folder / str(rank))  # each rank finds another folder under the same name
    for name in ("single", "sharded", "stale"):
        live = sharded_run(seed=1)
        with mock.patch.object(logging.getLogger("shardq8"), "warning") as warning:
            shardq8.load(f"/proc/self/cwd/{name}", *live)
        assert warning.call_count == (name == "stale" and rank == 0)
        train(*live, 1, first=2)
        assert_identical(snapshot(*live), expected)


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")
def test_a_rank_that_cannot_see_the_checkpoint_gets_rank_zeros(on_devices, tmp_path):
    on_devices(_own_disks, 2, tmp_path)
