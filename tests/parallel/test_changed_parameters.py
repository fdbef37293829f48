"""Parameters that change in mid-run are still stepped on the mean gradient."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import ranks
from tests.models import mlp


def _cast_and_back(module, optimizer):
    module.double().float()


def _move_and_back(module, optimizer):
    module.cpu().to(ranks.device())


def _replace(module, optimizer):
    params = optimizer.param_groups[0]["params"]
    del optimizer.state[params[0]]
    params[0] = module[0].weight = nn.Parameter(params[0].detach() * 0.5)


def _grow(module, optimizer):
    for param in module[-1].parameters():
        del optimizer.state[param]
        param.data = torch.cat([param.data, param.data[:8]])


def _follows_one_process(stage):
    batches = torch.randn(2, 4, 64).to(ranks.device())
    for change in (_cast_and_back, _move_and_back, _replace, _grow):
        module = mlp(64, 70, 64)
        alone = copy.deepcopy(module)
        ours, theirs = (torch.optim.AdamW(m.parameters(), eps=0.01) for m in (module, alone))
        model, _ = shardq8.shard(module, ours, stage, codec="fp32")
        runs = (model, module, ours, batches[dist.get_rank()]), (alone, alone, theirs, batches)
        for wrapper, inner, optimizer, batch in runs:
            for step in range(6):
                if step == 3:
                    change(inner, optimizer)
                wrapper(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(module.state_dict(), alone.state_dict(), rtol=0, atol=1e-6)

    module[0].bias.data = module[0].bias.data.repeat(2)
    with pytest.raises(RuntimeError, match="'0.bias' changed size.*del optimizer.state"):
        ours.step()


@pytest.mark.parametrize("stage", [1, 2])
def test_casting_moving_replacing_and_resizing(on_devices, stage):
    on_devices(_follows_one_process, 2, stage)


def _habits(stage):
    module = mlp(64, 70, 64)
    model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage)
    batch = torch.randn(4, 64).to(ranks.device())

    def bytes_after_a_step():
        model(batch).sum().backward()
        optimizer.step()
        ranks.assert_same_on_all_ranks(module.parameters())
        return shardq8.state_size(optimizer).bytes

    with pytest.raises(RuntimeError, match="state_dict.. of a sharded optimizer"):
        torch.distributed.checkpoint.state_dict.get_optimizer_state_dict(module, optimizer)
    optimizer.param_groups[0]["lr"] = 1e-3
    optimizer.zero_grad()
    sharded = bytes_after_a_step()
    assert sharded < 1.3 * sum(param.numel() for param in module.parameters())
    optimizer.__setstate__({"state": type(optimizer.state)(dict)})
    assert (len(optimizer.state), bytes_after_a_step()) == (0, sharded)
    optimizer.__init__(module.parameters(), lr=0.1)
    assert (len(optimizer.state), bytes_after_a_step()) == (0, sharded)

    assert module.share_memory()[0].weight.is_shared()
    for export in (lambda g: g.cpu().numpy(), lambda g: g.tolist(), pickle.dumps) * (stage == 2):
        with pytest.raises(RuntimeError, match="At stage 2 p.grad holds only"):
            export(module[0].weight.grad)

    before = copy.deepcopy(module.state_dict())
    module[-1].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(RuntimeError, match="during the backward pass"):
        model(batch).sum().backward()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 2])
def test_habits_neither_end_the_sharding_nor_see_unreduced_gradients(on_devices, stage):
    on_devices(_habits, 2, stage)


def test_state_that_torch_loaded_by_position_goes_by_name_once_sharded():
    module = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 70))
    twin = copy.deepcopy(module)
    source = shardq8.AdamW8bit(module.named_parameters())
    reordered = torch.optim.AdamW(list(twin.named_parameters())[::-1])

    def step(model, optimizer):
        model(torch.ones(70)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(module, source)
    twin.load_state_dict(module.state_dict())
    reordered.load_state_dict(copy.deepcopy(source.state_dict()))
    step(*shardq8.shard(twin, reordered))
    step(module, source)
    torch.testing.assert_close(twin.state_dict(), module.state_dict(), rtol=0, atol=0)
