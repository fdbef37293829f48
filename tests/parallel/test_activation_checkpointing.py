"""`activation_checkpointing=True` at every stage, beside DDP without it."""

import copy
import functools
import gc
import pickle
import random
import weakref

import pytest
import torch
from torch import nn

import shardq8
from tests import pretend_gpu, ranks
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.habits.table import autocast
from tests.parallel.fsdp.harness import WIDTH, Job, Layer, Net, batch, snapshot, step

ON = {"activation_checkpointing": True}
SETTINGS = [(1, {}), (2, {}), (2, {"step_in_backward": True}), (3, {})]


class Stateful(nn.Module):
    """It draws random numbers, and changes its buffers, its attributes and its argument."""

    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.norm, self.dropout, self.calls = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3), 0

    def forward(self, *, x, earlier):
        self.calls += 1
        earlier.append(x)
        y = self.dropout(self.norm(self.linear(sum(earlier))))
        return x + (y * random.uniform(0.5, 1) / self.calls).tanh()


class Dense(Net):
    def __init__(self):
        super().__init__(Stateful)

    def forward(self, x):
        x, earlier = self.first(x), []
        for layer in self.layers:
            x = layer(x=x, earlier=earlier)
        return self.last(x)


class Dropping(Layer):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.3, self.training)


def _trained(job, net, is_mixed=False, compiles=False, **options):
    model, optimizer = job.wrap(net, **options if job.stage else {})
    if compiles and job.stage:
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager")
    random.seed(0)
    for number in range(3):
        with autocast(is_mixed):
            loss = model.train()(batch(number)).float().square().mean()
        model.eval()  # which the second run must not see
        step(optimizer, loss)
    return dict(net.state_dict()), [getattr(each, "calls", 0) for each in net.modules()]


def with_state(job):
    return _trained(job, Dense())


def under_autocast(job):
    return _trained(job, Net(Dropping), is_mixed=True)


def with_blocks_inside_blocks(job):
    net = Net(lambda: nn.Sequential(Dropping(), nn.GRUCell(WIDTH, WIDTH)))
    return _trained(job, net, blocks=[nn.Sequential, Dropping])


def compiled(job):
    layer = lambda: nn.Sequential(Layer(), nn.BatchNorm1d(WIDTH))  # noqa: E731
    return _trained(job, Net(layer), compiles=True)


def _compare(case, tolerance, settings):
    expected = snapshot(case(Job(0)))
    for stage, options in settings:
        found = snapshot(case(Job(stage, **ON, **options)))
        where = f"stage {stage} {list(options)}: {{}}".format
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, msg=where)


def _all_cases():
    harness.quieten()
    cases = [(with_state, 2e-5, SETTINGS), (under_autocast, 0.02, SETTINGS[2:])]
    if ranks.device().type == "cpu":
        cases += [(with_blocks_inside_blocks, 2e-5, SETTINGS[2:]), (compiled, 2e-5, SETTINGS[1::2])]
    return harness.failures((c[0].__name__, functools.partial(_compare, *c)) for c in cases)


def test_it_gives_ddps_weights_buffers_and_names(on_devices):
    harness.require_none(on_devices(_all_cases, 2))


def _peaks_and_collectives():
    harness.quieten()
    found, width = {}, 1024
    for stage, is_on in ((stage, is_on) for stage in (1, 3) for is_on in (False, True)):
        layers = [[nn.Linear(width, width, device="cuda"), *[nn.GELU()] * 7] for _ in range(12)]
        net = nn.Sequential(*(nn.Sequential(*each) for each in layers))
        optimizer = torch.optim.SGD(net.parameters())
        model, _ = shardq8.shard(net, optimizer, stage, activation_checkpointing=is_on)
        x = torch.empty(1 << 16, width, device="cuda")
        for _ in range(3):
            before = torch.cuda.memory_allocated()
            with pretend_gpu.watch() as seen:
                step(optimizer, model(x).sum())
        peak = (seen.peak_bytes[0] - before) / x.nbytes
        found[stage, is_on] = peak, seen.collectives, seen.waits.total()
    return found


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")
def test_it_keeps_one_input_a_block_and_adds_no_collective_or_wait():
    found = ranks.run_hollow(_peaks_and_collectives, 8)
    for stage in (1, 3):
        (plain_peak, *plain_counts), (peak, *counts) = found[stage, False], found[stage, True]
        assert plain_peak >= 12 * 8
        assert peak < 12 + 8 + 3, "the blocks' inputs, one block's activations, and gradients"
        assert counts == plain_counts


def _alone(net, **options):
    return shardq8.shard(net, torch.optim.SGD(net.parameters()), **ON, **options)[0]


def _random_block(rng):
    kinds = [
        *(Layer, Dropping, nn.RReLU, nn.AlphaDropout),
        lambda: nn.BatchNorm1d(WIDTH, momentum=rng.choice([None, 0.3])),
        lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        lambda: Layer().requires_grad_(False),
    ]
    return nn.Sequential(Layer(), *(rng.choice(kinds)() for _ in range(rng.randint(1, 4))))


@pytest.mark.parametrize("seed", range(8))
def test_random_models_get_the_same_bits(seed):
    results = []
    for is_on in (False, True):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        net = Net(functools.partial(_random_block, rng), depth=rng.randint(2, 4))
        model = _alone(net) if is_on else net
        loss = sum(model(batch(n, rank=0)).square().mean() for n in range(rng.randint(1, 3)))
        for _ in range(rng.randint(1, 2)):
            loss.backward(retain_graph=True)
        results.append((net.state_dict(), [p.grad for p in net.parameters()], torch.rand(1)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_copies_and_a_model_that_is_sharded_anew_do_not_recompute():
    def runs_of(net):
        runs = []
        handle = net.layers[0].norm.register_forward_hook(lambda *_: runs.append(1))
        net(batch(0, rank=0)).sum().backward()
        handle.remove()
        return len(runs)

    model = _alone(net := Net())
    assert runs_of(model.module) == 2
    pickled = pickle.dumps(net)
    assert b"shardq8" not in pickled
    for other in (copy.deepcopy(net), pickle.loads(pickled)):
        net.zero_grad()
        assert runs_of(other) == 1
        assert all(param.grad is None for param in net.parameters())
    model, _ = shardq8.shard(net, torch.optim.SGD(net.parameters()))
    assert runs_of(model.module) == 1


def test_a_statistic_that_is_kept_with_its_graph_holds_no_earlier_steps():
    class Noting(Layer):
        def forward(self, x):
            self.statistic = x.square().mean()
            return super().forward(x)

    model, inputs = _alone(Net(Noting)), []
    model.module.layers[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    for number in range(4):
        model(batch(number, rank=0)).sum().backward()
    gc.collect()
    assert [each() is None for each in inputs] == [True, True, True, False]


def test_what_cannot_be_recomputed_is_refused():
    with pytest.raises(ValueError, match="finds no block.* blocks="):
        _alone(Layer())
    model = _alone(Net(lambda: nn.Sequential(nn.ReLU(inplace=True), Layer())))
    with pytest.raises(RuntimeError, match="layers.0 changes its input in place"):
        model(batch(0, rank=0))
