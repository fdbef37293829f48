"""Pickles hold plain data, and those of every release still open. Never rewrite a frozen one."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import ranks
from tests.optim.common import parameters, snapshot, train

FROZEN = Path(__file__).parent / "frozen"
RELEASES = ("first", "second")


@pytest.mark.parametrize("release", RELEASES)
def test_an_optimizer_of_an_earlier_release_takes_the_steps_that_it_took_then(release):
    optimizer, expected = pickle.loads(
        (FROZEN / f"optimizer-{release}-release.pickle").read_bytes()
    )
    assert optimizer.skipped_steps == 1
    actual = snapshot(train(optimizer, 2, first=2))
    torch.testing.assert_close(actual["weights"], expected)
    first, *others = (entry["codec"] for entry in actual["state"].values())
    assert (first, set(others)) == ("lattice", {"fp32"})


@pytest.mark.parametrize("release", RELEASES)
def test_strategies_and_public_names_of_earlier_releases_open(release):
    strategies, names = pickle.loads((FROZEN / f"names-{release}-release.pickle").read_bytes())
    assert all(value is getattr(shardq8, name) for name, value in names.items())
    later = {"compress": True, "master_weights": True} if release == "second" else {}
    for strategy in strategies:
        expected = type(strategy)(2, "fp32", ["*.bias"], **later)
        assert (strategy.stage, vars(strategy).keys()) == (2, vars(expected).keys())
        assert strategy._config == expected._config.with_ddp_options({})


def _gradients_of_frozen_models():
    found = []
    for release in RELEASES:
        contents = pickle.loads((FROZEN / f"models-{release}-release.pickle").read_bytes())
        for model in map(pickle.loads, contents):
            model(torch.full((1, 3), 1.0 + dist.get_rank())).sum().backward()
            found.append(model.module.weight.grad.unique().item())
            torch.manual_seed(0)
            assert model.module.weight.equal(nn.Linear(3, 2).weight)
    return found


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot unpickle a newer torch's DDP")
def test_wrapped_models_of_earlier_releases_still_train():
    """Each file has a model of one process, and then one that averages over two ranks."""
    assert ranks.run(_gradients_of_frozen_models, 2) == [[1, 1.5] * 2, [2, 1.5] * 2]


def test_a_new_pickle_names_only_the_optimizers_class():
    content = pickle.dumps(train(shardq8.AdamW8bit(parameters(), skip_nonfinite=True)))
    texts = {
        argument for _, argument, _ in pickletools.genops(content) if isinstance(argument, str)
    }
    assert {text for text in texts if text.startswith("shardq8")} == {"shardq8.optim.classes"}
