"""`step_in_backward` gives the bits of plain stage 2, and holds no gradients."""

import contextlib
import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardq8
from shardq8.optim.shard_set import shard_set_of
from tests import ranks
from tests.models import Awkward, assert_identical, mlp

SMALL_BUCKETS = {"bucket_cap_mb": 0.02}


class Net(nn.Module):
    """Each habit uses its weights in a way that a careless early step would get wrong."""

    def __init__(self, habit="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.habit = habit
        self.layers = nn.ModuleList(nn.Linear(70, 70) for _ in range(6))
        if habit == "tied":
            self.layers[5].weight = self.layers[0].weight
        self.to(ranks.device())

    def forward(self, seed):
        generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
        x = torch.randn(4, 70, generator=generator).to(ranks.device()).requires_grad_()
        layers, last = list(self.layers), self.layers[5]
        if self.habit == "unused":
            del layers[4]
        if self.habit == "unused on one rank" and dist.get_rank() == 0:
            del layers[4]
        if self.habit == "unused later" and seed >= 10:
            del layers[3 if seed < 20 else 3 + dist.get_rank() % 2]
        if self.habit == "used later" and seed < 10:
            del layers[4]
        if "reused" in self.habit:
            layers.insert(0, last)
        if self.habit == "detached":
            x = x @ last.weight.detach()
        if self.habit == "data":
            x = x @ last.weight.data
        for layer in layers:
            if "checkpointed" in self.habit:
                x = checkpoint(layer, x, use_reentrant="reentrant" in self.habit).tanh()
            else:
                x = layer(x).tanh()
        return x.square().mean()


HABITS = [
    "plain",
    "tied",
    "unused",
    "unused on one rank",
    "unused later",
    "used later",
    "detached",
    "data",
    "checkpointed",
    "checkpointed, reused",
    "checkpointed, reentrant",
    "checkpointed, reentrant, reused",
]


def _adamw(module, **options):
    return [shardq8.AdamW8bit(module.parameters(), lr=0.02, **options)]


def _one_pass(model, step):
    model(10 * step).backward()


def _follows_plain(module, build, path, passes=_one_pass, early=None, **options):
    results = []
    for own in ({}, {"step_in_backward": True, **(early or {})}):
        copied = copy.deepcopy(module)
        model, optimizers = shardq8.shard(copied, build(copied), 2, **SMALL_BUCKETS | options | own)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        for step in range(3):
            passes(model, step)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad(set_to_none=passes is not _with_zeros)
        shardq8.save(path, model, optimizers)
        results.append([copied.state_dict(), torch.load(path, "cpu")["optimizer_states"]])
        dist.barrier()
    assert_identical(*results, (getattr(module, "habit", None), build, passes))


def _without_sync(model, step):
    with model.no_sync():
        model(10 * step + 1).backward()
    _one_pass(model, step)


def _as_in_nanogpt(model, step):
    for micro_batch in (1, 0):
        model.require_backward_grad_sync = micro_batch == 0
        model(10 * step + micro_batch).backward()


def _with_zeros(model, step):
    _one_pass(model, step)


def _clipped(model, step):
    _one_pass(model, step)
    nn.utils.clip_grad_value_(model.parameters(), 1e-4, foreach=bool(step % 2))


def _habits(path):
    for habit in HABITS:
        _follows_plain(Net(habit), _adamw, path)
    for habit in ("unused later", "checkpointed, reentrant"):
        for passes in (_without_sync, _with_zeros):
            _follows_plain(Net(habit), _adamw, path, passes)
    _follows_plain(Net("unused later"), _adamw, path, _as_in_nanogpt)
    _follows_plain(Net("unused"), _adamw, path, _clipped, {"clip_value": 1e-4})


@pytest.mark.parametrize(("transport", "size"), [("direct", 1), ("direct", 2), ("strict", 3)])
def test_any_habit_gives_the_bits_of_plain_stage_2(transport, size, tmp_path):
    ranks.run(_habits, size, tmp_path / "ckpt", transport=transport)


@pytest.mark.nccl
def test_any_habit_gives_the_bits_of_plain_stage_2_on_gpus(tmp_path):
    ranks.run(_habits, 2, tmp_path / "ckpt", transport="nccl")


def _gradient_cached(model, step):
    """As sentence-transformers' cached losses: the pieces are run once backward has begun."""

    def replay(_):
        with torch.enable_grad():
            for piece in range(2 + step % 2):
                model(10 * step + piece).backward()

    with torch.no_grad():
        loss = model(10 * step)
    loss.requires_grad_().register_hook(replay)
    (loss * 1).backward()


def _cached_losses(path):
    _follows_plain(Net(), _adamw, path, _gradient_cached)
    model, optimizer = _early(Net())
    _train(model, optimizer, range(1))
    with pytest.raises(RuntimeError, match="gradient-cached loss"):
        _gradient_cached(model, 1)


def test_a_gradient_cached_loss_trains_or_is_named(on_devices, tmp_path):
    on_devices(_cached_losses, 2, tmp_path / "ckpt")


def _mixed(module):
    weights = [layer.weight for layer in module.layers]
    biases = [layer.bias for layer in module.layers]
    return [
        shardq8.Muon8bit(weights[:2]),
        shardq8.LAMB8bit(weights[2:4], lr=0.02),
        shardq8.AdamW8bit([*weights[3:5], *biases[:3]], lr=0.02),
        torch.optim.Adadelta([weights[5], *biases[3:]]),
    ]


def _options(path):
    with (
        pytest.warns(UserWarning, match="as it is")
        if not dist.get_rank()
        else contextlib.nullcontext()
    ):
        _follows_plain(Net(), _mixed, path)
        _follows_plain(Net(), _mixed, path, _clipped, {"clip_value": 1e-4})
    module = Awkward(torch.bfloat16)
    _follows_plain(module, _adamw, path, master_weights=True, offload=True)
    _follows_plain(module, _adamw, path, compress=True)
    _follows_plain(module, _adamw, path, codec="lattice4", offload=True)
    _follows_plain(Net("unused later"), _adamw, path, shard_size=1, compress=True)


def test_other_optimizers_and_options(on_devices, tmp_path):
    on_devices(_options, 2, tmp_path / "ckpt")


def _gradient_bytes(module):
    grads = [param.grad for param in module.parameters() if param.grad is not None]
    held = [grad.shard.values if hasattr(grad, "shard") else grad for grad in grads]
    return sum(values.untyped_storage().nbytes() for values in held)


def _holds_nothing():
    for habit in ("plain", "checkpointed, reentrant", "unused"):
        module = Net(habit)
        module.layers.extend(mlp(70, 70)[0] for _ in range(14))
        model, optimizers = shardq8.shard(module, _adamw(module), 2, **SMALL_BUCKETS)
        model(0).backward()
        expected = optimizers[0].grad_norm(), module.layers[0].weight.grad.norm()

        model, (optimizer,) = shardq8.shard(
            module, _adamw(module), 2, step_in_backward=True, **SMALL_BUCKETS
        )
        before, seen = module.layers[-1].weight.clone(), []

        def look(_, module=module, before=before, seen=seen):
            seen.append((_gradient_bytes(module), module.layers[-1].weight.equal(before)))

        module.layers[0].weight.register_hook(look)
        for step in range(2):
            model(0).backward()
            assert _gradient_bytes(module) == 0
            optimizer.step()
            if not step:
                found = optimizer.grad_norm(), module.layers[0].weight.grad.norm()
                torch.testing.assert_close(found, expected)
            optimizer.zero_grad(set_to_none=False)
        for held, is_unchanged in seen:
            assert held < 3 * before.nbytes, habit
            assert not is_unchanged


def test_gradients_are_freed_from_the_first_pass_on_and_their_norms_remain(on_devices):
    on_devices(_holds_nothing, 2)


def _early(module, **options):
    model, (optimizer,) = shardq8.shard(
        module, _adamw(module), 2, step_in_backward=True, **SMALL_BUCKETS, **options
    )
    return model, optimizer


def _train(model, optimizer, steps):
    for step in steps:
        _one_pass(model, step)
        optimizer.step()


def _fails(_):
    raise ZeroDivisionError


def _failure(path):
    unbroken, module = Net(), Net()
    _train(*_early(unbroken), range(3))
    model, optimizer = _early(module)
    _train(model, optimizer, [0])
    shardq8.save(path, model, optimizer)
    hook = module.layers[0].weight.register_hook(_fails)
    with pytest.raises(ZeroDivisionError):
        _one_pass(model, 1)
    hook.remove()
    for refused in (
        lambda: shardq8.save(path, model, optimizer),
        lambda: shardq8.save(path, module),
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match="backward pass failed half way.*Resume"):
            refused()
    shardq8.load(path, model, optimizer)
    optimizer.zero_grad()
    _train(model, optimizer, [1, 2])
    assert_identical(module.state_dict(), unbroken.state_dict())


def test_a_failed_pass_is_never_saved_and_a_load_recovers_from_it(on_devices, tmp_path):
    on_devices(_failure, 2, tmp_path / "ckpt")


def _misuse(path):
    module = Net()
    with pytest.raises(ValueError, match="skip_nonfinite needs every gradient.*Look at the loss"):
        _early(module, skip_nonfinite=True)
    model, optimizer = _early(module, clip_value=0.5)
    with pytest.raises(RuntimeError, match="Train in bfloat16"), torch.autocast("cpu", torch.half):
        model(0)
    assert_identical(module.state_dict(), Net().state_dict())

    _one_pass(model, 0)
    stepped = copy.deepcopy(module.state_dict())
    for refused, message in [
        (lambda: optimizer.clip_grad_norm_(1.0), "Clip by value, with clip_value"),
        (lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0), "Pass clip_value"),
        (lambda: nn.utils.clip_grad_value_(model.parameters(), 0.25), "Pass clip_value"),
        (lambda: optimizer.grad_norm(1), "only their L2 norms"),
        (module.layers[0].weight.grad.full_tensor, "freed"),
        (lambda: shardq8.save(path, model, optimizer), r"step\(\) must come next"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            refused()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with pytest.raises(RuntimeError, match="GradScaler cannot work"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] *= 2
    with pytest.warns(RuntimeWarning, match="too late for this step"):
        optimizer.step()
    optimizer.step()
    assert_identical(module.state_dict(), stepped)

    _one_pass(model, 1)
    with pytest.raises(RuntimeError, match="require_backward_grad_sync = False for all passes but"):
        _one_pass(model, 2)

    for discard in (
        lambda module: module.zero_grad(set_to_none=False),
        lambda module: module.layers[2].zero_grad(),
    ):
        model, optimizer = _early(module := Net())
        _one_pass(model, 0)
        discard(module)
        for refused in (optimizer.step, functools.partial(shardq8.save, path, module)):
            with pytest.raises(RuntimeError, match="zeroed or dropped between backward and step"):
                refused()
    core = shard_set_of(optimizer)  # as an error's traceback would keep it
    del model, optimizer, refused
    gc.collect()
    shardq8.save(path, Net())
    with pytest.raises(RuntimeError, match="zeroed or dropped"):
        shardq8.save(path, module)
    del core

    for habit, message in [
        ("checkpointed, reentrant, reused", "pass use_reentrant=False"),
        ("detached", "modified by an inplace operation"),
    ]:
        model, optimizer = _early(module := Net())
        _train(model, optimizer, [0])
        module.habit = habit
        with pytest.raises(RuntimeError, match=message):
            _one_pass(model, 1)


def test_what_needs_every_gradient_first_is_refused(tmp_path):
    ranks.run(_misuse, 1, tmp_path / "ckpt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_in_backward": True}, "step_in_backward=True needs stage=2"),
        ({"compress": True}, "compress=True needs stage=2"),
        ({"stage": 2, "compress": "no"}, "must be True or False"),
        ({"stage": 2, "clip_value": 1.0}, "call torch.nn.utils.clip_grad_value_"),
        ({"stage": 2, "step_in_backward": True, "clip_value": 0}, "must be a positive number"),
        ({"shard_size": 0}, "positive integer"),
        (
            {"shard_size": 2},
            r"does not divide the number of ranks, which is 1. Choose one of \[1\]",
        ),
        ({"offload": 1}, 'offload must be True, False or "all"'),
    ],
)
def test_bad_options_are_refused(options, message):
    module = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=message):
        shardq8.shard(module, torch.optim.AdamW(module.parameters()), **options)
