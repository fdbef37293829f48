"""Full checkpoints of Lightning's FSDP strategies number their state by the model's order."""

import random

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.distributed.fsdp import OptimStateKeyType, StateDictType, fully_shard

import shardq8
from tests import ranks
from tests.integrations.lightning.common import Plain, fit
from tests.models import assert_identical
from tests.optim.common import train
from tests.optim.placement.common import whole


def _layers():
    """Most have one shape, so nothing but a number can tell them apart."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(5)), nn.Linear(4, 2))


def _optimizer(model, groups, cls=torch.optim.AdamW, named=False, **options):
    members = list(model.named_parameters() if named else model.parameters())
    return cls([{"params": [members[at] for at in group]} for group in groups], **options)


def _moments(model, optimizer, name="exp_avg"):
    return [optimizer.state.get(param, {}).get(name) for param in model.parameters()]


@pytest.mark.parametrize("renumbered", [False, True])
@pytest.mark.parametrize(
    ("cls", "name", "options"),
    [
        (torch.optim.AdamW, "exp_avg", {}),
        (torch.optim.SGD, "momentum_buffer", {"momentum": 0.9}),
        (shardq8.AdamW8bit, "exp_avg", {}),
    ],
)
def test_state_reaches_its_parameter_in_any_groups(renumbered, cls, name, options):
    for seed in range(30):
        rng = random.Random(seed)
        chosen = rng.sample(range(rng.choice([5, 7])), rng.choice([4, 5, 5]))
        cut = rng.choice([2, len(chosen)])
        groups, named = [part for part in (chosen[:cut], chosen[cut:]) if part], seed % 3 == 0
        old, new = _layers(), _layers()
        source = train(_optimizer(old, groups, cls, named, **options), 1)
        saved = source.state_dict()
        if renumbered:
            saved = get_optimizer_state_dict(old, source)
            saved = Fsdp.rekey_optim_state_dict(saved, OptimStateKeyType.PARAM_ID, old)
        _, target = shardq8.shard(new, _optimizer(new, groups, cls, named, **options))
        target.load_state_dict(saved)
        assert_identical(_moments(new, target, name), _moments(old, source, name), [seed])


def test_a_numbering_that_could_be_either_is_refused_until_it_is_sorted():
    old, new, groups = _layers(), _layers(), [[2, 3, 0, 1]]
    source = _optimizer(old, groups)
    for layers in (old[:2], old[:4]):  # as when layers are unfrozen
        layers(torch.ones(4)).sum().backward()
        source.step()
    _, target = shardq8.shard(new, _optimizer(new, groups))
    saved = source.state_dict()
    with pytest.raises(shardq8.CheckpointError, match="could be numbered.*sort the saved state"):
        target.load_state_dict(saved)
    saved["state"] = dict(sorted(saved["state"].items()))
    target.load_state_dict(saved)
    assert_identical(_moments(new, target), _moments(old, source))


class Reversed(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return self.adamw(list(self.parameters())[::-1])


def _from_model_parallel(path):
    def theirs():
        return ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)

    unbroken, resumed = Reversed(), Reversed()
    fit(unbroken, theirs(), limit_val_batches=0)
    fit(Reversed(), theirs(), limit_val_batches=0, max_epochs=1).save_checkpoint(path)
    ours = shardq8.ShardQ8Strategy(stage=2, codec="fp32")
    fit(resumed, ours, limit_val_batches=0, ckpt_path=path)
    torch.testing.assert_close(whole(resumed), whole(unbroken))


def test_a_run_of_model_parallel_strategy_goes_on(tmp_path):
    ranks.run(_from_model_parallel, 2, tmp_path / "a.ckpt")


def _from_the_first_fsdp(path):
    """This saves as FSDPStrategy does, which itself needs a GPU."""
    groups, new = [[2, 0, 1, 4, 3]], _layers()[:5]
    old = Fsdp(_layers()[:5], device_id=torch.device("cpu"), use_orig_params=True)
    source = _optimizer(old, groups)
    old(torch.ones(4)).sum().backward()
    source.step()
    with Fsdp.state_dict_type(old, StateDictType.FULL_STATE_DICT):
        weights, by_name = old.state_dict(), Fsdp.optim_state_dict(old, source)
    saved = Fsdp.rekey_optim_state_dict(by_name, OptimStateKeyType.PARAM_ID, old)
    torch.save({"state_dict": weights, "optimizer_states": [saved]}, path)

    model, target = shardq8.shard(new, _optimizer(new, groups))
    shardq8.load(path, model, target)
    for name, param in new.named_parameters():
        assert_identical(target.state[param]["exp_avg"], by_name["state"][name]["exp_avg"])


def test_a_checkpoint_of_the_first_fsdp_is_known_by_its_weights(tmp_path):
    ranks.run(_from_the_first_fsdp, 1, tmp_path / "a.ckpt")
