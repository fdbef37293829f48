"""`overlap_step` beside the other options, torch.compile and Lightning."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import shardq8
from shardq8._compat import compile_private
from shardq8.parallel.engine import engine_of
from tests import ranks
from tests.integrations.lightning import common
from tests.models import assert_identical
from tests.parallel.overlap import jobs

pytestmark = pytest.mark.keeps_ranks


def _with_muon(module):
    matrices = [param for param in module.blocks.parameters() if param.dim() == 2]
    others = [param for param in module.parameters() if not any(param is m for m in matrices)]
    return [torch.optim.AdamW(others), torch.optim.Muon(matrices, ns_steps=1)]


OPTIONS = {
    "stage 1": {"stage": 1},
    "compress": {"compress": True},
    "compress on the reference": {"compress": True, "backend": "reference"},
    "Muon": {"optimizers": _with_muon},
    "Muon at stage 1": {"optimizers": _with_muon, "stage": 1},
    "step_in_backward": {"step_in_backward": True},
    "offload in bf16": {"offload": True, "dtype": torch.bfloat16, "master_weights": True},
    "activation_checkpointing": {"activation_checkpointing": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_gives_the_bits_that_it_gives_without_overlap(on_ranks, name):
    on_ranks(_with_options, 2, OPTIONS[name])


def _with_options(options):
    jobs.compare(steps=4, **options)


def _in_groups():
    for options in ({"stage": 1}, {"stage": 2}, {"compress": True}):
        jobs.compare(shard_size=2, **options)


def test_so_does_shard_size(on_devices):
    on_devices(_in_groups, 4)


def _state_is_replaced():
    def forget(job):
        for state in job.optimizer.state.values():
            state["step"].zero_()
        job.optimizer.state.clear()

    jobs.compare(forget, compress=True)


def test_the_state_can_be_cleared_while_compressed_changes_travel(on_devices):
    on_devices(_state_is_replaced, 2)


def _in_place(module, compile_with):
    for block in module.blocks:
        block.compile(**compile_with)


def _wrapped(module, compile_with):
    module.blocks = nn.ModuleList(torch.compile(block, **compile_with) for block in module.blocks)


def _as_a_function(module, compile_with):
    head = torch.compile(lambda hidden, weight: hidden @ weight.t(), **compile_with)
    module.head.forward = lambda hidden: head(hidden, module.head.weight)


def _called_directly(module, compile_with):
    for block in module.blocks:
        block.forward = torch.compile(block.forward, **compile_with)
    module.forward = lambda tokens, _: module.blocks[0].forward(module.embedding(tokens)).sum()


def _compiled(how, most_graphs):
    graphs = []

    def backend(graph, inputs):
        assert {type(each) for each in inputs} <= {torch.Tensor, nn.Parameter}
        graphs.append(graph)
        return graph.forward

    def build():
        torch.compiler.reset()
        graphs.clear()
        module = jobs.Net()
        if how:
            how(module, {"backend": backend, "fullgraph": True})
        return module

    def compile_the_wrapper(job):
        job.model = job.model if how else torch.compile(job.model, backend=backend)

    job = jobs.compare(before=compile_the_wrapper, build=build, steps=5)
    assert 1 <= len(graphs) <= most_graphs
    assert any(map(compile_private.was_traced, job.params))
    jobs.take_step(job)
    return type(job.params[-4]) is not nn.Parameter


@pytest.mark.parametrize(
    ("how", "most_graphs", "blocks_overlap"),
    [
        (_in_place, 1, True),
        (_wrapped, 1, True),
        (_as_a_function, 1, None),
        # torch 2.11 finds no reason to compile it again, so the overlap goes on there.
        (_called_directly, 2, torch.__version__ < "2.13"),
        (None, 2, False),
    ],
)
def test_compiled_code_waits_and_is_not_compiled_again(run_ranks, how, most_graphs, blocks_overlap):
    overlaps = run_ranks(_compiled, 2, how, most_graphs)
    assert blocks_overlap is None or overlaps == [blocks_overlap] * 2


@pytest.mark.nccl
def test_compiled_blocks_wait_on_a_gpu(run_ranks):
    assert all(run_ranks(_compiled, 2, _in_place, 1, transport="nccl"))


class Manual(common.Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()


def _fit(cls, stage):
    from lightning.pytorch.callbacks import WeightAveraging

    results = []
    for overlaps in (False, True):
        torch.manual_seed(0)
        module, strategy = cls(), functools.partial(shardq8.ShardQ8Strategy, stage=stage)
        common.fit(module, strategy(overlap_step=overlaps), callbacks=[WeightAveraging()])
        assert {type(param) for param in module.parameters()} == {nn.Parameter}
        results.append(module.state_dict())
    assert_identical(*results)


@pytest.mark.parametrize(("cls", "stage"), [(common.Plain, 1), (Manual, 2)])
@pytest.mark.parametrize("transport", ["gloo", pytest.param("nccl", marks=pytest.mark.nccl)])
def test_under_lightning(transport, cls, stage):
    ranks.run(_fit, 2, cls, stage, transport=transport)


class Backwards(nn.ModuleDict):
    def __init__(self):
        names = "unused", "last", "middle", "first"
        super().__init__({name: nn.Linear(96, 96, bias=False) for name in names})

    def forward(self):
        return self["last"](self["middle"](self["first"](torch.ones(96)))).sum()


def _order_of_gathers():
    job, sent = jobs.start(True, build=Backwards), []
    engine = engine_of(job.module)
    job.model().backward()
    with mock.patch.object(engine.overlap, "send", sent.append):
        job.optimizer.step()
    return [engine.name(param) for bucket in sent for param in bucket.members.values()]


def test_weights_leave_in_the_order_in_which_forward_uses_them(run_ranks):
    expected = [f"{name}.weight" for name in ("first", "middle", "last", "unused")]
    assert run_ranks(_order_of_gathers, 2) == [expected] * 2
