"""The model is wrapped in one way when it is saved, and in another when it is loaded."""

import itertools
import random
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import shardq8
from shardq8.checkpoint import restoring
from shardq8.comm.group import Group
from tests.checkpoint.common import snapshot
from tests.models import Awkward, assert_identical, train

WRAPPERS = (torch.compile, checkpoint_wrapper, nn.DataParallel)


def _model(chance=None):
    """Wrapped at random in every place. All linear layers have one shape, so a swap would load."""

    def wrapped(module):
        for wrapper in chance.sample(WRAPPERS, chance.randrange(3)) if chance else ():
            module = wrapper(module)
        return module

    def block():
        norm = nn.utils.spectral_norm(nn.Linear(4, 4))  # it loads by its version in `_metadata`
        return nn.Sequential(wrapped(nn.Linear(4, 4)), wrapped(norm), nn.BatchNorm1d(4))

    return wrapped(nn.Sequential(wrapped(block()), wrapped(block())))


def _values(model):
    return list(model.state_dict().values())


def test_weights_load_whatever_the_wrappers_were_and_are(tmp_path):
    chance = random.Random(0)
    for turn in range(18):
        saved, live = _model(chance), _model(chance)
        if turn % 3:
            shardq8.save(tmp_path / "ckpt", saved, None, ["single", "sharded"][turn % 2])
        else:  # a plain loop's file keeps even the outermost wrapper's name
            torch.save({"model": saved.state_dict()}, tmp_path / "plain")
        shardq8.load(tmp_path / ("ckpt" if turn % 3 else "plain"), live)
        assert_identical(_values(live), _values(saved))


def _with_a_module_of_its_own():
    model = nn.Linear(4, 4)
    model.module = nn.Linear(4, 4)
    return model


def test_a_users_own_submodule_named_module_is_no_wrapper(tmp_path):
    saved, live = nn.DataParallel(_with_a_module_of_its_own()), _with_a_module_of_its_own()
    torch.save({"model": saved.state_dict()}, tmp_path / "ckpt")
    shardq8.load(tmp_path / "ckpt", live)
    assert_identical(live.state_dict(), saved.module.state_dict())
    with pytest.raises(shardq8.CheckpointError, match='Unexpected.*"module.module.weight"'):
        shardq8.load(tmp_path / "ckpt", nn.Linear(4, 4))


def test_a_part_of_the_weights_loads_under_wrappers():
    saved = nn.Sequential(OrderedDict(body=nn.Linear(4, 4), old_head=nn.Linear(4, 4)))
    live = nn.Sequential(OrderedDict(body=torch.compile(nn.Linear(4, 4)), head=nn.Linear(4, 4)))
    head, weights = live.head.weight.clone(), nn.DataParallel(saved).state_dict()
    with pytest.raises(shardq8.CheckpointError, match='Missing[^:]*: "head.weight"'):
        restoring.restore("ckpt", Group(), [(live, weights)])
    restoring.restore("ckpt", Group(), [(live, weights)], strict=False)
    assert_identical([live.body.weight, live.head.weight], [saved.body.weight, head])


def _unsharded(folder):
    def build(wrap, seed):
        torch.manual_seed(seed)
        module = Awkward()
        return wrap(module), shardq8.AdamW8bit(module.parameters())

    for wrap, layout in itertools.product(
        (DistributedDataParallel, lambda module: module), ("single", "sharded")
    ):
        saved, live = build(wrap, 0), build(wrap, 1)
        train(*saved, 2)
        path = folder / f"{wrap is DistributedDataParallel}-{layout}"
        shardq8.save(path, *saved, layout)
        shardq8.load(path, *live)
        for run in (saved, live):
            train(*run, 1, first=2)
        assert_identical(snapshot(*live), snapshot(*saved))


def test_an_optimizer_that_is_not_sharded_is_saved_once(on_devices, tmp_path):
    on_devices(_unsharded, 2, tmp_path)
    first, second = (file.stat().st_size for file in tmp_path.glob("True-sharded/rank-*"))
    assert first + second < (tmp_path / "True-single").stat().st_size
    assert max(first, second) < 0.6 * (first + second)
