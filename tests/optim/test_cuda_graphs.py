"""A captured step, on the driver double and on a GPU where there is one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardq8 import AdamW8bit
from tests.kernels.emulator import emulated_cuda
from tests.models import assert_identical
from tests.optim.common import each_rule, ours, parameters, params_of, set_grads, snapshot, train

# Enough tensors that the table takes several launches to deliver.
MANY = [(4100,), *[(size,) for size in range(1, 70)]]


@pytest.fixture
def gpu():
    with emulated_cuda() as gpu:
        yield gpu


def test_replays_follow_the_gradients_lr_scale_and_overflow_flag(gpu):
    def make():
        optimizer = AdamW8bit(parameters(MANY), lr=torch.tensor(0.1), capturable=True)
        train(optimizer, 1)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(1.0), torch.tensor(0.0)
        return optimizer

    graphed, eager = make(), make()
    gpu.take_calls()
    gpu.uploads.clear()
    with gpu.capture():
        graphed.step()
    assert not gpu.uploads, "a graph would read the host's buffer again at each replay"
    names = {call.name for call in gpu.take_calls()}
    assert names == {"cuCtxPushCurrent_v2", "cuLaunchKernel", "cuCtxPopCurrent_v2"}
    assert_identical(snapshot(graphed), snapshot(eager))

    for step in range(1, 4):
        set_grads(eager, step)
        for static, fresh in zip(params_of(graphed), params_of(eager), strict=True):
            static.grad.copy_(fresh.grad)
        for optimizer in (graphed, eager):
            optimizer.param_groups[0]["lr"].mul_(0.5)
            optimizer.grad_scale.fill_(3 * step)
            optimizer.found_inf.fill_(step == 2)
        gpu.replay()
        eager.step()
    assert_identical(snapshot(graphed), snapshot(eager))
    assert int(graphed.state[params_of(graphed)[0]]["step"]) == 3


@pytest.mark.parametrize(
    ("options", "warm_up", "message"),
    [
        ({}, 1, "capturable=True"),
        ({"capturable": True}, 0, "Take one step"),
        ({"capturable": True, "betas": (torch.tensor(0.9), torch.tensor(0.99))}, 1, "tensor betas"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(gpu, options, warm_up, message):
    optimizer = train(AdamW8bit(parameters([(30,)]), **options), warm_up)
    with gpu.capture(), pytest.raises(RuntimeError, match=message):
        train(optimizer, 1)


def test_clipping_norms_and_skipping_read_nothing_on_the_host(gpu):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function)
            return function(*args, **kwargs or {})

    optimizer, operations = train(ours("lamb", parameters([(30,)]), skip_nonfinite=True), 1), set()
    gpu.take_calls()
    with Recorder():
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
    assert len(gpu.take_launches()) == 4
    assert torch.ops.aten._local_scalar_dense.default not in operations


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@each_rule
def test_a_real_graph_replays_the_eager_step(rule):
    def make():
        params, lr = [p.detach().cuda() for p in parameters(MANY)], torch.tensor(0.1, device="cuda")
        return train(ours(rule, params, lr=lr, capturable=True, skip_nonfinite=True), 1)

    def step(optimizer):
        optimizer.clip_grad_norm_(10.0)
        optimizer.step()

    graphed, eager, graph = make(), make(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(graphed)
    for number in range(1, 5):
        set_grads(eager, number)
        if number == 2:
            params_of(eager)[0].grad[0] = torch.inf
        for static, fresh in zip(params_of(graphed), params_of(eager), strict=True):
            static.grad.copy_(fresh.grad)
        for optimizer in (graphed, eager):
            optimizer.param_groups[0]["lr"].mul_(0.5)
        graph.replay()
        step(eager)
    assert_identical(snapshot(graphed), snapshot(eager))
    assert graphed.skipped_steps == 1
