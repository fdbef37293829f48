"""What killed saves leave must go before the next save needs the room. A live save's must stay."""

import gc
import os
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist

import shardq8
from shardq8.checkpoint.store import atomic
from tests import ranks
from tests.checkpoint import s3
from tests.checkpoint.common import sharded_run

# What the path held, and the layout of the save that is killed or still running.
CASES = [("sharded", "sharded"), (None, "sharded"), ("single", "single")]


def _bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _before_publishing(action):
    publish = atomic.publish
    return mock.patch.object(atomic, "publish", lambda *places: (action(), publish(*places)))


def _before_committing_an_upload(action):
    import s3fs

    commit = s3fs.S3File.commit

    def noted(file):
        if not file.autocommit:
            action()
        commit(file)

    return mock.patch.object(s3fs.S3File, "commit", noted)


def _killed_saves(paths, host):
    """Each rank is a job of its own, which dies when it has written all but the last step."""
    rank = dist.get_rank()
    run = sharded_run(1, process_group=[dist.new_group([r]) for r in range(len(paths))][rank])
    path, old, new = paths[rank]
    if path.startswith(s3.BUCKET):
        s3.connect()
    is_upload = path.startswith(s3.BUCKET) and new == "single"
    before_last_step = _before_committing_an_upload if is_upload else _before_publishing
    if old:
        shardq8.save(path, *run, old, "old")
    dist.barrier()
    with (
        mock.patch("socket.gethostname", return_value=host or os.uname().nodename),
        before_last_step(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    ):
        shardq8.save(path, *run, new)


def _kill(folder, cases=CASES, host=None):
    paths = [(f"{folder}/{n}/last.ckpt", *case) for n, case in enumerate(cases)]
    assert not any(ranks.run(_killed_saves, len(paths), paths, host, may_die=True))


def _age(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize(
    ("name", "host"), [("last.ckpt", None), ("other.ckpt", None), ("last.ckpt", "elsewhere")]
)
def test_the_next_save_needs_no_room_for_a_killed_one(name, host, tmp_path):
    run = sharded_run(1)
    shardq8.save(tmp_path / "measure" / "ckpt", *run, "sharded")
    one = _bytes_in(tmp_path / "measure")
    _kill(tmp_path, host=host)
    for number, (old, new) in enumerate(CASES):
        folder, peaks = tmp_path / str(number), []
        assert _bytes_in(folder) > (bool(old) + 0.9) * one
        with _before_publishing(lambda f=folder, p=peaks: p.append(_bytes_in(f))):
            shardq8.save(folder / name, *run, new)
        assert max(peaks) < (bool(old) + 1.1) * one
        assert not list(folder.rglob(".*"))
        if old and name != "last.ckpt":
            assert shardq8.load(folder / "last.ckpt", *run) == "old"


def test_another_machines_save_to_another_name_goes_once_it_has_long_been_idle(tmp_path):
    _kill(tmp_path, host="elsewhere")
    for number in range(len(CASES)):
        folder = tmp_path / str(number)
        _age(folder, atomic.IDLE_SECONDS + 5)
        left = set(folder.rglob("*"))
        if CASES[number][1] == "sharded":
            for file in folder.rglob("rank-*"):
                file.touch()  # it is still writing, under a lock that may not show here
            shardq8.save(folder / "other.ckpt", *sharded_run(1))
            assert set(folder.rglob("*")) == left | {folder / "other.ckpt"}
        _age(folder, atomic.IDLE_SECONDS + 5)
        shardq8.save(folder / "other.ckpt", *sharded_run(1))
        assert not list(folder.rglob(".*"))
        assert len(list(folder.rglob("rank-*"))) == (CASES[number][0] == "sharded")


def _unfinished_uploads(fs, folder):
    bucket, prefix, _ = fs.split_path(folder)
    keys = [upload["Key"] for upload in fs.list_multipart_uploads(bucket)]
    return [key for key in keys if key.startswith(f"{prefix}/")]


def test_on_s3_a_single_file_is_uploaded_in_place(s3_folder, s3_requests):
    fs, path, run = s3.connect(), f"{s3_folder}/last.ckpt", sharded_run(1)
    first = len(s3_requests)
    shardq8.save(path, *run, extra="old")
    sent = [each.path for each in s3_requests[first:] if each.method == "PUT"]
    assert [path.endswith("/last.ckpt") for path in sent] == [False, True]  # a claim, and one part
    assert not fs.transaction.files

    with pytest.raises(TypeError, match="pickle"):
        shardq8.save(path, *run, extra=(each for each in "new"))
    with _before_committing_an_upload(mock.Mock(side_effect=KeyboardInterrupt)):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            shardq8.save(path, *run, extra="new")
    gc.collect()  # an fsspec file closes itself when it is freed
    assert shardq8.load(path, *run) == "old"
    assert not _unfinished_uploads(fs, s3_folder)
    assert len(fs.find(s3_folder)) == 1


def test_on_s3_a_killed_save_goes_after_a_day(s3_folder):
    _kill(s3_folder, CASES[:2])
    fs, run = s3.connect(), sharded_run(1)
    for number, (old, new) in enumerate(CASES[:2]):
        folder = f"{s3_folder}/{number}"
        left = fs.find(folder)
        bucket, prefix, _ = fs.split_path(folder)
        fs.call_s3("create_multipart_upload", Bucket=bucket, Key=f"{prefix}/the user's")
        assert len(_unfinished_uploads(fs, folder)) == 1 + (new == "single")
        shardq8.save(f"{folder}/other.ckpt", *run)
        assert len(fs.find(folder)) == len(left) + 1
        with mock.patch.object(atomic, "time") as clock:
            clock.time.return_value = time.time() + atomic.REMOTE_IDLE_SECONDS + 5
            shardq8.save(f"{folder}/other.ckpt", *run)
        assert len(fs.find(folder)) == 1 + 3 * bool(old)
        assert _unfinished_uploads(fs, folder) == [f"{prefix}/the user's"]
    assert shardq8.load(f"{s3_folder}/0/last.ckpt", *run) == "old"


def _beside_a_stalled_save(root):
    rank = dist.get_rank()
    run = sharded_run(1, process_group=[dist.new_group([r]) for r in range(2)][rank])
    for number, (old, new) in enumerate(CASES):
        folder = root / str(number)
        if rank == 0:
            if old:
                shardq8.save(folder / "last.ckpt", *run, old)
            stalls = [dist.barrier]
            with _before_publishing(lambda s=stalls: s and (s.pop()(), dist.barrier())):
                shardq8.save(folder / "last.ckpt", *run, new, "stalled")
            assert shardq8.load(folder / "last.ckpt", *run) == "stalled"
        else:
            dist.barrier()
            _age(folder, 10 * atomic.IDLE_SECONDS)
            for name in ("other.ckpt", "last.ckpt"):
                shardq8.save(folder / name, *run, new)
            dist.barrier()


def test_a_live_save_is_left_alone_however_long_it_stalls(tmp_path):
    ranks.run(_beside_a_stalled_save, 2, tmp_path)
    assert not list(tmp_path.rglob(".*"))


def test_an_older_releases_drafts_go_and_a_users_files_stay(tmp_path):
    theirs = [".shardq8-notes.tmp", ".shardq8-1.tmp", "last.ckpt.previous-0a1b2c3d", "x.tmp"]
    (tmp_path / ".shardq8-0123456789ab-0a1b2c3d.tmp").mkdir()
    for name in (*theirs, ".shardq8-0123456789ab-0a1b2c3d.tmp/rest-0a1b2c3d.pt"):
        (tmp_path / name).write_text("content")
    _age(tmp_path, atomic.IDLE_SECONDS + 5)
    shardq8.save(tmp_path / "last.ckpt", *sharded_run(1))
    assert sorted(os.listdir(tmp_path)) == sorted([*theirs, "last.ckpt"])
