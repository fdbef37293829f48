"""A step that is interrupted either finishes, or cannot be saved."""

import itertools
import os
import signal
from unittest import mock

import pytest
import torch.distributed as dist

import shardq8
from shardq8.parallel.buckets import Bucket
from tests import ranks
from tests.checkpoint.common import sharded_run, snapshot
from tests.models import assert_identical


def _train(model, optimizer, step):
    optimizer.zero_grad()
    model(step).backward()
    optimizer.step()


def _between_two_buckets(action):
    calls, start = itertools.count(), Bucket.gathers

    def interrupted(*arguments):
        if next(calls) == 1:
            action()
        return start(*arguments)

    return mock.patch.object(Bucket, "gathers", interrupted)


def _ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def _finishes(stage, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for victims in ((0, 1), (1,)):
        run, unbroken, resumed = (sharded_run(stage=stage) for _ in range(3))
        if dist.get_rank() in victims:
            with _between_two_buckets(_ctrl_c), pytest.raises(KeyboardInterrupt):
                _train(*run, 0)
        else:
            _train(*run, 0)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        shardq8.save(path, *run)
        shardq8.load(path, *resumed)
        _train(*unbroken, 0)
        for each in (unbroken, resumed):
            _train(*each, 1)
        assert_identical(snapshot(*resumed), snapshot(*unbroken))


@pytest.mark.parametrize("stage", [1, 2])
def test_ctrl_c_takes_effect_once_the_step_is_whole(on_devices, stage, tmp_path):
    on_devices(_finishes, 2, stage, tmp_path / "ckpt")


def _refuses(stage, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run, unbroken = sharded_run(stage=stage), sharded_run(stage=stage)
    for each in (run, unbroken):
        _train(*each, 0)
    shardq8.save(path, *run, extra="good")
    for failure in (lambda: 1 / 0, lambda: (_ctrl_c(), _ctrl_c())):
        with _between_two_buckets(failure), pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
            _train(*run, 1)
        with pytest.raises(RuntimeError, match="nor stepped again"):
            _train(*run, 1)
        for optimizer, layout in itertools.product((run[1], None), ("single", "sharded")):
            with pytest.raises(RuntimeError, match="failed half way.*last checkpoint"):
                shardq8.save(path, run[0], optimizer, layout)
        shardq8.save(path.with_name("another model"), unbroken[0])
        assert shardq8.load(path, *run) == "good"
    for each in (run, unbroken):
        _train(*each, 1)
    assert_identical(snapshot(*run), snapshot(*unbroken))
    shardq8.save(path, *run)
    ranks.assert_same_on_all_ranks(run[0].parameters())


@pytest.mark.parametrize("stage", [1, 2])
def test_a_step_that_failed_half_way_never_replaces_a_checkpoint(on_devices, stage, tmp_path):
    on_devices(_refuses, 2, stage, tmp_path / "ckpt")
