import contextlib
import copy
import pickle
import resource
import signal

import pytest
import torch

import shardq8
from shardq8.optim.state.param_state import stored_in
from tests.models import Awkward, assert_identical, train

both_layouts = pytest.mark.parametrize("layout", ["single", "sharded"])


@contextlib.contextmanager
def full_disk(most_bytes):
    """Writing any file beyond this size raises."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def sharded_run(steps=0, seed=0, **options):
    torch.manual_seed(seed)
    module = Awkward()
    optimizer = torch.optim.AdamW(module.parameters())
    model, optimizer = shardq8.shard(module, optimizer, bucket_cap_mb=0.03, **options)
    train(model, optimizer, steps)
    return model, optimizer


def snapshot(model, optimizer):
    groups = [{**group, "params": None} for group in optimizer.param_groups]
    return _copied([model.state_dict(), list(optimizer.state.values()), groups])


def _copied(value):
    """Does as `copy.deepcopy`, which takes longer for a few tensors than a load does."""
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in stored_in(value).items()}
    if isinstance(value, list):
        return list(map(_copied, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def assert_refused(path, model, optimizer, message):
    before = snapshot(model, optimizer)
    with pytest.raises(shardq8.CheckpointError, match=message) as caught:
        shardq8.load(path, model, optimizer)
    assert_identical(snapshot(model, optimizer), before)
    return str(caught.value)


def needs_trust(path):
    """Newer torch reads its format from before 1.6 only with `weights_only=False`."""
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        return True
    return False
