"""Two calls of `shard` whose models have weights in common."""

import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import ranks
from tests.models import assert_identical
from tests.parallel.fsdp.harness import WIDTH, Job, Layer, snapshot, train

BOTH_STAGES = list(itertools.product((1, 2), repeat=2))


def _trained(stages, turns, is_same=False, is_thawed=False, drops_wrapper=False):
    """Two heads on one body train in turns. Without stages, one process trains them."""
    torch.manual_seed(0)
    body, batches = nn.Linear(128, 128), torch.randn(2, 4, 128).to(ranks.device())
    models = [nn.Sequential(body, nn.Linear(128, width)).to(ranks.device()) for width in (64, 200)]
    models = [models[0]] * 2 if is_same else models
    jobs = [(model, torch.optim.AdamW(model.parameters(), eps=0.01)) for model in models]
    body.requires_grad_(not is_thawed)
    for index, stage in enumerate(stages):
        jobs[index] = shardq8.shard(*jobs[index], stage, codec="fp32")
        if drops_wrapper and index == 0:
            jobs[0] = None, jobs[0][1]
    body.requires_grad_()
    for model, optimizer in map(jobs.__getitem__, turns):
        optimizer.zero_grad()
        model(batches[dist.get_rank()] if stages else batches).square().mean().backward()
        optimizer.step()
    return [model.state_dict() for model in models]


def _assert_as_alone(stages, turns, **options):
    ours, expected = _trained(stages, turns, **options), _trained((), turns, **options)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6)


def _takes_over():
    for stages, is_same, drops_wrapper in itertools.product(BOTH_STAGES, *[(False, True)] * 2):
        _assert_as_alone(stages, (1, 1), is_same=is_same, drops_wrapper=drops_wrapper)
    _assert_as_alone((2, 2), (1, 1), is_thawed=True)
    _assert_as_alone((1, 1), (0, 1, 0, 1))
    for stages, is_same in itertools.product(BOTH_STAGES, (False, True)):
        if is_same or stages != (1, 1):
            with pytest.raises(RuntimeError, match="a later shardq8.shard has taken its param"):
                _trained(stages, (1, 0), is_same)


def test_the_later_call_trains_them_and_the_earlier_never_steps_wrongly(on_devices):
    on_devices(_takes_over, 2)


def _shares_a_frozen_body():
    def trained(stage):
        torch.manual_seed(0)
        body, batches = nn.Linear(64, 64).requires_grad_(False), torch.randn(2, 4, 64)
        models = [nn.Sequential(body, nn.Linear(64, 70)).to(ranks.device()) for _ in range(2)]
        jobs = [(model, torch.optim.AdamW(model.parameters(), eps=0.01)) for model in models]
        jobs = [shardq8.shard(*job, stage, codec="fp32") for job in jobs] if stage else jobs
        batch = (batches[dist.get_rank()] if stage else batches).to(ranks.device())
        for model, optimizer in jobs * 2:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [model.state_dict() for model in models]

    torch.testing.assert_close(trained(2), trained(0), rtol=0, atol=1e-6)


def test_models_that_share_only_frozen_weights_both_train_at_stage_2(on_devices):
    on_devices(_shares_a_frozen_body, 2)


def _saves_the_earlier_job(folder, layout):
    def started():
        net = nn.Sequential(Layer(), Layer(), nn.Linear(WIDTH, WIDTH))
        net.scale = nn.Parameter(torch.ones(()))
        net.register_forward_hook(lambda module, _, output: output * module.scale)
        return net, *job.wrap(net)

    job = Job(3)
    net, model, optimizer = started()
    train(model, optimizer)
    train(*job.wrap(nn.Sequential(net[1], net[0])))  # where each has the other's name
    shardq8.save(folder / "both", model, optimizer, layout)
    shardq8.save(folder / "weights", model, layout=layout)
    saved = snapshot(net)
    train(model, optimizer)
    ranks.assert_same_on_all_ranks([net.scale])

    resumed, model, optimizer = started()
    shardq8.load(folder / "weights", model)
    assert_identical(snapshot(resumed), saved)
    shardq8.load(folder / "both", model, optimizer)
    train(model, optimizer)
    torch.testing.assert_close(snapshot(resumed), snapshot(net))


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_at_stage_3_the_earlier_job_still_trains_saves_and_resumes(on_devices, layout, tmp_path):
    on_devices(_saves_the_earlier_job, 2, tmp_path, layout)


def _frees_the_earlier_job(stage):
    job = Job(stage)
    net = nn.Sequential(Layer(), Layer(), nn.Linear(WIDTH, WIDTH))
    model, net.optimizer = job.wrap(net)  # as a LightningModule holds it, through its Trainer
    train(model, net.optimizer)
    later = job.wrap(net[:2])
    earlier = weakref.ref(net.optimizer)
    del net, model
    ranks.free_dropped_models(ranks.device())
    assert earlier() is None
    train(*later)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_later_job_does_not_keep_the_earlier_optimizer_alive(on_ranks, stage):
    on_ranks(_frees_the_earlier_job, 2, stage)
