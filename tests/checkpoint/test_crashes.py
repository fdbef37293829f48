import contextlib
import errno
import os
from unittest import mock

import pytest
import torch.distributed as dist

import shardq8
from shardq8.checkpoint.store import atomic, folders
from shardq8.checkpoint.store.location import Location
from tests import ranks
from tests.checkpoint import kills
from tests.checkpoint.common import both_layouts, full_disk, sharded_run, snapshot
from tests.models import assert_identical


@pytest.mark.parametrize(("old", "new"), kills.CASES)
def test_a_kill_leaves_the_old_checkpoint_or_the_new(old, new, tmp_path):
    case = (tmp_path / "run", old, new, 0)
    functions = [function for function, _ in kills.lines_of_a_save(*case)]
    last = {function: index for index, function in enumerate(functions)}
    points = [last["_pass_on"] - 9, functions.index("publish"), last["publish"], len(functions) - 1]
    outcomes = [kills.kill(*case, point) for point in points]
    assert (outcomes[0], outcomes[-1]) == ("old", "new")


@pytest.mark.parametrize("new", ["single", "sharded"])
def test_a_kill_of_another_rank_before_it_has_written_leaves_the_old(new, tmp_path):
    case = (tmp_path / "run", "sharded", new, 1)
    assert kills.kill(*case, len(kills.lines_of_a_save(*case)) // 2) == "old"


def _failing_saves(path, layout, background):
    def save(*run, target=path, extra=None):
        done = shardq8.save(target, *run, layout, extra, background=background)
        if done:
            shardq8.load(path, *sharded_run())  # reports a failure that nobody has asked about

    old, new = sharded_run(1), sharded_run(2)
    save(*old)
    files = sorted(path.parent.rglob("*"))
    victim = dist.get_rank() == (layout == "sharded")
    with full_disk(20000) if victim else contextlib.nullcontext(), pytest.raises(OSError) as caught:  # noqa: PT011
        save(*new)
    assert caught.value.errno == errno.EFBIG
    assert str(path.parent) in str(caught.value)

    with pytest.raises((NotADirectoryError, FileExistsError)):
        save(*new, target=os.path.join(__file__, "ckpt"))
    with pytest.raises(Exception, match="lambda"):
        save(*new, extra=lambda: 0)
    if dist.get_rank() == 1:
        new[1].register_state_dict_pre_hook(lambda _: {}["only on rank 1"])
    with pytest.raises(KeyError, match="only on rank 1"):
        save(*new)

    assert sorted(path.parent.rglob("*")) == files
    shardq8.load(path, *new)
    assert_identical(snapshot(*new), snapshot(*old))


@pytest.mark.parametrize(
    ("layout", "background"), [("single", False), ("sharded", False), ("sharded", True)]
)
def test_a_failure_on_one_rank_raises_the_real_error_on_all(layout, background, tmp_path):
    ranks.run(_failing_saves, 2, tmp_path / "ckpt", layout, background)


def test_a_background_failure_that_was_handled_does_not_stop_the_retry(tmp_path):
    run = sharded_run(1)
    (tmp_path / "file").touch()
    done = shardq8.save(tmp_path / "file" / "ckpt", *run, "sharded", background=True)
    with pytest.raises(NotADirectoryError):
        done.result()
    shardq8.save(tmp_path / "ckpt", *run, extra="retried")
    assert shardq8.load(tmp_path / "ckpt", *run) == "retried"


def _own_disks(folder):
    run = sharded_run(1)
    # Each rank finds another folder under the same name.
    os.makedirs(folder / str(dist.get_rank()))
    os.chdir(folder / str(dist.get_rank()))
    with pytest.raises(OSError, match="file system that all ranks share"):
        shardq8.save("/proc/self/cwd/ckpt", *run, "sharded")


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")
def test_the_sharded_layout_needs_a_shared_file_system(tmp_path):
    ranks.run(_own_disks, 2, tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def _out_of_step(path, layout):
    model, optimizer = sharded_run(1)
    if dist.get_rank() == 1:
        optimizer.state.clear()
    with pytest.raises(RuntimeError, match="do not hold all of"):
        shardq8.save(path, model, optimizer, layout)


@both_layouts
def test_state_with_a_hole_is_never_saved(layout, tmp_path):
    ranks.run(_out_of_step, 2, tmp_path / "ckpt", layout)
    assert not os.listdir(tmp_path)


@both_layouts
def test_a_users_folder_is_never_overwritten_or_removed(layout, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FileExistsError, match="other files.*manifest.json"):
        shardq8.save(tmp_path, *sharded_run(1), layout)
    folders.remove(Location.of(tmp_path))
    assert os.listdir(tmp_path) == ["manifest.json"]


def test_a_users_file_inside_a_checkpoint_survives(tmp_path):
    path, run = tmp_path / "ckpt", sharded_run(1)
    shardq8.save(path, *run, "sharded")
    (path / "notes.txt").write_text("keep")
    shardq8.save(path, *run, "sharded")
    assert len(os.listdir(path)) == 4
    with pytest.raises(FileExistsError, match="notes.txt"):
        shardq8.save(path, *run, "single")
    folders.remove(Location.of(path))
    assert os.listdir(path) == ["notes.txt"]


@both_layouts
@pytest.mark.parametrize("old", ["single", "sharded"])
def test_saving_over_a_link_leaves_its_target(layout, old, tmp_path):
    run = sharded_run(1)
    shardq8.save(tmp_path / "best", *run, old, "best")
    (tmp_path / "last").symlink_to("best")
    shardq8.save(tmp_path / "last", *run, layout, "last")
    assert [shardq8.load(tmp_path / name, *run) for name in ("best", "last")] == ["best", "last"]


@both_layouts
def test_a_link_to_another_place_is_written_through(layout, tmp_path):
    run, link = sharded_run(1), tmp_path / "home" / "ckpt"
    link.parent.mkdir()
    link.symlink_to(tmp_path / "scratch")
    for extra in (1, 2):
        shardq8.save(link, *run, layout, extra)
        assert link.is_symlink()
        assert shardq8.load(tmp_path / "scratch", *run) == extra


def test_layouts_replace_each_other_where_names_cannot_be_swapped(tmp_path):
    run = sharded_run(1)
    with mock.patch.object(atomic, "_exchange", return_value=False):
        for layout in ("single", "sharded", "single"):
            shardq8.save(tmp_path / "ckpt", *run, layout, layout)
            assert shardq8.load(tmp_path / "ckpt", *run) == layout
            assert os.listdir(tmp_path) == ["ckpt"]


def test_bad_arguments_are_named(tmp_path):
    model, optimizer = sharded_run()
    with pytest.raises(ValueError, match="'single' or 'sharded'"):
        shardq8.save(tmp_path / "a", model, optimizer, "zip")
    with pytest.raises(ValueError, match="needs layout='sharded'"):
        shardq8.save(tmp_path / "a", model, optimizer, background=True)
    with pytest.raises(TypeError, match="Expected an optimizer.*not a dict"):
        shardq8.save(tmp_path / "a", model, {"optimizer": "AdamW"})
    with pytest.raises(FileNotFoundError, match="absent"):
        shardq8.load(tmp_path / "absent", model, optimizer)
    assert not os.listdir(tmp_path)
