"""Copies, averages and changes of structure."""

import copy
import io

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests import ranks
from tests.parallel.fsdp.habits.table import habit
from tests.parallel.fsdp.habits.writes import Clip
from tests.parallel.fsdp.harness import WIDTH, Layer, Net, batch, snapshot, train


@habit()
def torchs_averaged_model_follows(job):
    before = copy.deepcopy(net := Net().to(ranks.device())).requires_grad_(False)
    model, optimizer = job.wrap(net)
    averages = [AveragedModel(net), AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5))]
    state = {name: values.clone() for name, values in net.state_dict().items()}
    for number in range(3):
        train(model, optimizer, 1, number)
        for average in averages:
            average.update_parameters(net)
        for kept, live in zip(before.parameters(), net.parameters(), strict=True):
            kept.lerp_(live.detach(), 0.5)
        for name, values in net.state_dict().items():
            state[name].mul_(0.9).add_(values, alpha=0.1)
    with torch.no_grad():
        return averages, before, state, averages[1](batch(9))


@habit()
def gathered_gives_whole_weights_and_keeps_changes(job):
    model, optimizer = job.wrap(net := Clip())
    train(model, optimizer, 2)
    with job.gathered(model):
        assert {type(param) for param in net.parameters()} == {nn.Parameter}
        copied, file = copy.deepcopy(net), io.BytesIO()
        if dist.get_rank() == 0:
            torch.save(net, file)
            output = net(batch(9))
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            torch.testing.assert_close(loaded(batch(9)), output)
            assert b"shardq8" not in file.getvalue()
        if dist.get_rank() == 0 or not job.stage:
            nn.init.eye_(net.first.weight)
            net.logit_scale.data.fill_(0.75)
    with job.gathered(net.layers[1]):
        net.layers[1].linear.bias.data[3:] = 0.5
        partly = model(batch(9)).detach() if job.stage == 3 else net(batch(9)).detach()
    train(model, optimizer, 2, 2)
    return net, copied, partly


@habit(stages=(1, 3))
def gathered_has_gradients_and_keeps_hooks(job):
    model, optimizer = job.wrap(net := Net())
    prune.identity(net.last, "weight")
    with job.gathered(net):
        net.layers[0].linear.bias.register_hook(lambda grad: grad * 0)
    model(batch(9)).sum().backward()
    with job.gathered(net):
        net.zero_grad()
    prune.remove(net.last, "weight")
    for number in range(2):
        model(batch(number)).square().mean().backward()
        with job.gathered(net):
            norm = clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return net, norm


@habit(stages=(2, 3))
def a_layer_is_added_after_wrapping(job):
    """DDP would let it diverge, so under DDP it is there from the start."""
    net, added = nn.Sequential(Layer(), Layer()), nn.Linear(WIDTH, WIDTH).to(ranks.device())
    params = list(net.to(ranks.device()).parameters())
    model, optimizer = job.wrap(net if job.stage else net.append(added), params)
    if job.stage:
        net.append(added)
    optimizer.add_param_group({"params": added.parameters()})
    train(model, optimizer)
    return net


@habit()
def the_model_is_moved_and_cast_after_training(job):
    train(*job.wrap(net := Net()), steps=1)
    kept = snapshot(net)
    with torch.no_grad():
        return kept, net.double()(batch(9).double()), net.float().cpu()(batch(9).cpu())
