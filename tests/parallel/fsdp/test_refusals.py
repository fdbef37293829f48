"""What stage 3 cannot do raises our own error in time, and the way out that it names works."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import nn

import shardq8
from tests import ranks
from tests.models import assert_identical
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.habits.differing_ranks import Dropping
from tests.parallel.fsdp.harness import WIDTH, Job, Layer, Net, batch, snapshot, step, train


def _whole_weights_are_not_saved_or_addressed():
    model, optimizer = Job(3).wrap(net := Net())
    for attempt in (
        lambda: torch.save(net.state_dict(), io.BytesIO()),
        lambda: torch.save({k: v.cpu() for k, v in net.state_dict().items()}, io.BytesIO()),
        lambda: pickle.dumps(net),
        lambda: save(net.state_dict()),
        lambda: copy.deepcopy(model),
        lambda: hex(net.first.weight.data_ptr()),
        lambda: net.first.weight.data_ptr() % 16,
    ):
        with pytest.raises(RuntimeError, match="shardq8.gathered"):
            attempt()
    with pytest.raises(RuntimeError, match="assign it a new nn.Parameter"):
        net.first.weight.data = torch.zeros(3)
    with pytest.raises(ValueError, match="deepcopy inside"):
        shardq8.shard(net.layers[0], torch.optim.AdamW(net.layers[0].parameters()), 2)
    Job(3).wrap(other := Net())
    with pytest.raises(ValueError, match="separate jobs.*deepcopy of each"):
        Job(3).wrap(nn.Sequential(net, other))
    with pytest.raises(RuntimeError, match=r"assign `weight.data.clone\(\)`"):
        torch.zeros(WIDTH).data = net.first.bias.data
    with pytest.raises(RuntimeError, match="Make the copy inside"):
        copy.deepcopy(net)(batch(0)).sum().backward()
    assert "shardq8.gathered" in f"{net.first.weight}"
    for wrapped in (net, nn.Sequential(net.first)):
        with pytest.raises(ValueError, match="DistributedDataParallel cannot wrap.* deepcopy"):
            nn.parallel.DistributedDataParallel(wrapped)
    with shardq8.gathered(model):
        assert save(net.state_dict())
        whole = copy.deepcopy(net)
    nn.parallel.DistributedDataParallel(whole)(batch(0)).sum().backward()
    train(model, optimizer, 1)


def _gradients_that_were_not_reduced_are_not_stepped():
    model, optimizer = Job(3).wrap(net := Net())
    before = snapshot(net)
    with model.no_sync():
        model(batch(0)).sum().backward()
    with pytest.raises(RuntimeError, match="last backward pass outside"):
        optimizer.step()
    weight = net.first.weight
    ascent = weight.grad * (0.05 / weight.grad.norm()).to(weight)  # SAM's, for each rank
    for write in (weight.data.add_, lambda change: setattr(weight, "data", weight.data + change)):
        with pytest.raises(RuntimeError, match="backward pass outside no_sync"):
            write(ascent)
    optimizer.zero_grad()
    with shardq8.gathered(net):
        late = model(batch(0)).sum()
        model(batch(0)).sum().backward()
        with pytest.raises(RuntimeError, match="train outside that block"):
            optimizer.step()
    with pytest.raises(RuntimeError, match="last backward pass outside"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="run both outside"):
        late.backward()
    optimizer.zero_grad()
    with pytest.raises(KeyError), shardq8.gathered(net):
        {}[nn.init.zeros_(net.first.weight)]
    assert_identical(snapshot(net), before)
    train(model, optimizer, 1)


def _autograds_own_checks_hold():
    class Overwriting(Layer):
        def forward(self, x):
            return self.linear(x).tanh().add_(1)

    model, optimizer = Job(3).wrap(Net(Overwriting))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(batch(0)).sum().backward()
    model, optimizer = Job(3).wrap(nn.Sequential(Layer(), Layer()))
    stale = model(batch(0)).sum()
    train(model, optimizer, 1)
    with pytest.raises(RuntimeError, match="an optimizer has stepped since"):
        stale.backward()


def _torch_func_works_outside_blocks():
    class Physical(Layer):
        def forward(self, x):
            return torch.func.vmap(torch.func.grad(lambda row: self.linear(row).tanh().sum()))(x)

    unused = {"find_unused_parameters": True}
    with pytest.raises(RuntimeError, match="Pass blocks="):
        train(*Job(3).wrap(Net(Physical)))
    results = []
    for stage, options in ((0, {}), (3, {"blocks": []})):
        train(*Job(stage, **options).wrap(net := Net(Physical), ddp_only=unused))
        results.append(snapshot(net))
    torch.testing.assert_close(*results)


def _calls_on_one_rank_are_named():
    """The other rank goes on to its next step, and afterwards both have trained as usual."""

    def enter():
        with shardq8.gathered(net):
            pass

    def evaluate():
        with torch.no_grad():
            model(batch(9))

    train(*Job(0).wrap(expected := Net()), steps=10)
    model, optimizer = Job(3).wrap(net := Net())
    average = net.first.weight.data.clone()
    for number, (message, call) in enumerate(
        [
            ("weight or gradient", lambda: net.first.weight.data.norm()),  # before any step
            (None, None),
            ("an update of", lambda: average.lerp_(net.first.weight.data, 0.1)),
            ("an update of", lambda: net.first.load_state_dict(expected.first.state_dict())),
            ("of layers.0.linear.weight", lambda: net.layers[0].linear.weight.tolist()),
            (r"mean\(\) of a weight", lambda: net.first.weight.data.mean()),
            ("shardq8.gathered", enter),
            ("model", evaluate),
            ("grad_norm", optimizer.grad_norm),
            (None, None),
        ]
    ):
        if call and dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=f"{message}.* on every rank"):
                call()
        train(model, optimizer, 1, number)
    torch.testing.assert_close(snapshot(net), snapshot(expected))


def _modules_that_come_to_differ_are_refused():
    model, optimizer = Job(3).wrap(net := Net())
    with pytest.raises(ValueError, match="different modules"):
        shardq8.gathered((net, net.first)[dist.get_rank()]).__enter__()
    for stage in (1, 2, 3):
        _, _kept = Job(stage).wrap(alike := Net())
        with pytest.raises(ValueError, match=r"at layers\.0.*at layers\.1"):
            shardq8.gathered(alike.layers[dist.get_rank()]).__enter__()
    with pytest.raises(TypeError, match="takes a torch.nn.Module"):
        shardq8.gathered(optimizer).__enter__()
    with pytest.raises(RuntimeError, match="do that to a deepcopy"), shardq8.gathered(net):
        net.to(torch.float32 if dist.get_rank() else torch.float16)
    assert net.first.weight.dtype == torch.float32
    with shardq8.gathered(net):
        net.last = nn.Linear(WIDTH, 3).to(ranks.device())
    optimizer.add_param_group({"params": net.last.parameters()})
    train(model, optimizer, 2)
    ranks.assert_same_on_all_ranks(snapshot(net).values())
    model, optimizer = Job(3).wrap(net := Net())
    with shardq8.gathered(net):
        net.last.weight.data, net.last.bias.data = net.last.weight.data[:1], net.last.bias.data[:1]
    assert model(batch(0)).shape == (4, 1)
    with pytest.raises(RuntimeError, match="last.weight was resized.*shardq8.shard again"):
        train(model, optimizer, 1)
    train(*Job(3).wrap(net))
    ranks.assert_same_on_all_ranks(snapshot(net).values())


def _all_refusals():
    harness.quieten()
    _whole_weights_are_not_saved_or_addressed()
    _gradients_that_were_not_reduced_are_not_stepped()
    _autograds_own_checks_hold()
    _torch_func_works_outside_blocks()
    _modules_that_come_to_differ_are_refused()
    _calls_on_one_rank_are_named()
    model, _ = Job(3).wrap(Net())
    dist.destroy_process_group()
    for use in (lambda: model(torch.ones(WIDTH)), shardq8.gathered(model).__enter__):
        with pytest.raises(RuntimeError, match="has been destroyed"):
            use()


def test_refusals_name_a_way_out_and_lose_nothing(on_devices):
    on_devices(_all_refusals, 2)


def _differs_late():
    harness.quieten()
    model, optimizer = Job(3).wrap(net := Dropping())
    for number in range(2):
        step(optimizer, model(batch(number), ()).sum())
    before = net.last.weight.to_local().clone()
    # The rank that keeps to the usual order waits in a gather until the other has exited.
    with pytest.raises(RuntimeError) as caught:
        step(optimizer, model(batch(2), (1,) if dist.get_rank() == 0 else ()).sum())
    assert_identical(net.last.weight.to_local(), before)
    return str(caught.value)


def test_ranks_that_begin_to_differ_late_are_told_the_option_that_the_habits_use():
    message = ranks.run(_differs_late, 2)[0]
    assert "the layer 'layers.2' must be called on every rank" in message
    assert "find_unused_parameters=True" in message
