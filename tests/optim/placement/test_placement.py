"""However parameters are cut into runs, the bits are the same. Ranks are threads here."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from shardq8.optim.engine import Engine
from shardq8.optim.placement.base import Owners, Placement
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state.saved import TensorShard
from shardq8.optim.state_dict import saving
from tests.models import assert_identical
from tests.optim.common import (
    clones,
    each_rule,
    ours,
    parameters,
    params_of,
    set_grads,
    snapshot,
    train,
)

# The edges between ranks 0, 1 and 2, by a parameter's size. Rank 3 owns nothing. fp32 state may be
# cut between multiples of 64, which is inside a kernel's block.
EDGES = {64 * 128: (256, 5120), 67 * 71: (0, 4608), 300: (64, 192)}
SHAPES = [(64, 128), (67, 71), (300,)]
RANKS = 4


@dataclass(frozen=True)
class WithItsGradient(Placement):
    is_direct = False

    def local_grad(self, param, grad):
        return grad.view(-1)[self.start : self.stop].clone()

    def grad_shape(self, param):
        return (self.stop - self.start,)


class Thread(Engine, Owners):
    ranks = RANKS

    def __init__(self, rank, board, barrier, stage):
        self.rank, self.board, self.barrier = rank, board, barrier
        self.kind, self.sums = Placement if stage == 1 else WithItsGradient, 0

    def admit(self, codecs, undivided):
        self.params = list(codecs)

    def run(self, param, rank):
        edges = 0, *EDGES[param.numel()], param.numel(), param.numel()
        start, stop = edges[rank:][:2]
        return (start, stop) if start < stop else (0, 0)

    def placement(self, param, undivided):
        return self.kind(*self.run(param, self.rank), owners=self, bucket=param.dim())

    def gather(self, value):
        self.board[self.rank] = copy.deepcopy(value)
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def reduce(self, tensor):
        self.sums += 1
        return sum(self.gather(tensor))

    def step(self, updater):
        updater.update(1)
        updater.update(2)
        for param in self.params:
            for rank, theirs in enumerate(self.gather(param.data)):
                run = slice(*self.run(param, rank))
                param.data.view(-1)[run] = theirs.view(-1)[run]


def on_ranks(make, work, stage):
    optimizers, board = [make() for _ in range(RANKS)], [None] * RANKS
    barrier = threading.Barrier(RANKS, timeout=60)
    for rank, optimizer in enumerate(optimizers):
        shard_set_of(optimizer).use(Thread(rank, board, barrier, stage))
    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(work, optimizers))
    return optimizers


def assert_parts_of(whole, optimizers):
    expected = whole.state_dict()
    parts = [saving.write(optimizer, as_shards=True) for optimizer in optimizers]
    for key, entry in expected["state"].items():
        for name, values in entry.items():
            shares = [part["state"][key][name] for part in parts]
            if torch.is_tensor(values) and name != "step":
                assert all(isinstance(share, TensorShard) for share in shares)
                assert_identical(torch.cat([share.values for share in shares]), values)
            else:
                assert_identical(shares, [values] * RANKS)
    for optimizer, part in zip(optimizers, parts, strict=True):
        assert_identical(params_of(optimizer), params_of(whole))
        assert part["shardq8"] == expected["shardq8"]


@each_rule
@pytest.mark.parametrize("stage", [1, 2])
def test_every_rule_gives_the_bits_of_one_process(rule, stage):
    def make():
        # Norms add up squares of very different sizes.
        params = [p.detach() * (3 * p.detach().flip(0)).exp() for p in parameters(SHAPES)]
        return ours(rule, params)

    whole, optimizers = train(make()), on_ranks(make, train, stage)
    assert_parts_of(whole, optimizers)
    sums = 3 if rule in ("lamb", "lars") else 0
    assert [shard_set_of(optimizer).engine.sums for optimizer in optimizers] == [sums] * RANKS


@pytest.mark.parametrize("master_weights", [False, True])
def test_16_bit_weights_also_after_loading_a_whole_state_dict(master_weights):
    whole = train(ours("adamw", parameters(SHAPES, torch.bfloat16), master_weights=master_weights))
    saved = snapshot(whole)

    def resume(optimizer):
        optimizer.load_state_dict(saved)
        train(optimizer, first=3)

    optimizers = on_ranks(
        lambda: ours("adamw", clones(whole), master_weights=master_weights), resume, 2
    )
    assert_parts_of(train(whole, first=3), optimizers)


@pytest.mark.parametrize("rule", ["adamw", "lamb"])
@pytest.mark.parametrize("stage", [1, 2])
def test_an_overflow_in_one_run_skips_the_step_on_every_rank(rule, stage):
    def work(optimizer):
        for step in range(3):
            set_grads(optimizer, step)
            if step == 1:
                params_of(optimizer)[2].grad[100] = torch.inf
            optimizer.step()
        return optimizer

    make = functools.partial(ours, rule, skip_nonfinite=True)
    optimizers = on_ranks(lambda: make(parameters(SHAPES)), work, stage)
    assert_parts_of(work(make(parameters(SHAPES))), optimizers)
    assert [(each.skipped_steps, shard_set_of(each).engine.sums) for each in optimizers] == [
        (1, 3)
    ] * RANKS


def test_a_rank_without_gradients_still_joins_the_sum():
    optimizers = on_ranks(lambda: ours("lamb", parameters(SHAPES)), lambda each: each.step(), 1)
    assert [shard_set_of(optimizer).engine.sums for optimizer in optimizers] == [1] * RANKS
