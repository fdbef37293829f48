"""Stage 3 follows DDP, writes our checkpoints, and never holds the whole model."""

import contextlib
import copy
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from shardq8.checkpoint.format import sharded_read
from shardq8.optim.placement import dtensor
from shardq8.parallel.blocks import find_blocks
from tests import ranks
from tests.models import assert_identical, without_names
from tests.optim.placement.common import ALIGNED, BOTH, Weights, logged, train, whole


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(70, 70), nn.BatchNorm1d(70)

    def forward(self, x):
        return x + self.norm(self.linear(x).tanh())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(101, 70)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(70, 101)
        self.head.weight = self.embedding.weight

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(101, (8,), generator=generator).to(ranks.device())
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x) / 10, tokens.flip(0))


def _on_device():
    return {"device_ids": [ranks.device()]} if ranks.device().type == "cuda" else {}


def _steps(model, optimizer, steps):
    for step in steps:
        with model.no_sync():
            model(100 * step + dist.get_rank()).backward()
        model(100 * step + 50 + dist.get_rank()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def _follows_ddp(path, shard_size):
    torch.manual_seed(dist.get_rank())  # rank 0's weights count
    module = Tied()
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(module).to(ranks.device()))
    expected, optimizer = (torch.optim.AdamW(m.parameters(), 0.05, eps=0.01) for m in (ddp, module))
    options = {"codec": "fp32", "shard_size": shard_size, **_on_device()}
    model, _ = shardq8.shard(module, optimizer, 3, **options)
    for pair in ((ddp, expected), (model, optimizer)):
        _steps(*pair, range(3))
    held = sum(dtensor.local(param).numel() for param in module.parameters())
    assert held < 0.55 * sum(param.numel() for param in ddp.parameters())
    for layout in ("single", "sharded"):
        shardq8.save(path, model, optimizer, layout)
        shardq8.load(path, loaded := Tied().to(ranks.device()))
        if dist.get_rank() == 0:
            torch.testing.assert_close(loaded.state_dict(), ddp.module.state_dict())
    manifest = json.loads((path / "manifest.json").read_text())
    assert "state_dict/head.weight" not in manifest["content"]["tensors"], "tied weights count once"
    with torch.no_grad():
        for each in (module, loaded):
            each.eval()
        shardq8.load(path, model)
        torch.testing.assert_close(module(0), loaded(0))
        module.double().head.bias.zero_()
        loaded.double().head.bias.zero_()
        assert_identical(whole(module), whole(loaded))
    with pytest.raises(RuntimeError, match="cannot be copied"):
        copy.deepcopy(model)


def test_with_fp32_state_it_follows_ddp(on_devices, tmp_path):
    on_devices(_follows_ddp, 2, tmp_path / "ckpt", None)


def test_shard_size_gives_a_hybrid_mesh(tmp_path):
    ranks.run(_follows_ddp, 4, tmp_path / "ckpt", 2)


def _leg(shapes, stage, source, target, layout, steps, dtype=torch.float32, **options):
    module = Weights(shapes, dtype)
    optimizer = shardq8.AdamW8bit(module.parameters(), lr=0.01)
    model, _ = shardq8.shard(module, optimizer, stage, **options)
    with logged() as lines:
        if source:
            shardq8.load(source, model, optimizer)
    train(model, optimizer, len(steps), steps[0])
    done = shardq8.save(target, model, optimizer, layout, background=layout == "sharded")
    if done:
        done.result()
    return whole(module), lines


def _alone(shapes, steps):
    module = Weights(shapes)
    train(module, optimizer := shardq8.AdamW8bit(module.parameters(), lr=0.01), steps)
    return whole(module), optimizer.state_dict()


def _moves(folder, legs):
    results = []
    for number, (stage, layout, options) in legs.items():
        for name, shapes in (("aligned", ALIGNED), ("ragged", BOTH)):
            source, target = (folder / f"{name}-{at}" for at in (number - 1, number))
            results.append(
                _leg(shapes, stage, number and source, target, layout, [number], **options)
            )
    return results


def test_a_run_moves_between_stages_and_numbers_of_ranks(tmp_path):
    on_two = {0: (1, "sharded", {}), 1: (3, "sharded", {}), 2: (2, "single", {})}
    on_four = {3: (3, "single", {}), 4: (3, "sharded", {"shard_size": 2})}
    found = ranks.run(_moves, 2, tmp_path, on_two)[0] + ranks.run(_moves, 4, tmp_path, on_four)[0]
    found += ranks.run(_moves, 1, tmp_path, {5: (3, "single", {})})[0]
    (aligned, _), (ragged, _) = found[-2:]
    expected, state = _alone(ALIGNED, 6)
    assert_identical(aligned, expected)
    saved = torch.load(tmp_path / "aligned-5")["optimizer_states"][0]
    assert_identical(without_names(saved), without_names(state))
    assert [len(lines) for _, lines in found] == [0, 0] + [0, 1] * 5
    assert "re-encoded" in found[-1][1][0]
    start, expected = whole(Weights(BOTH)), _alone(BOTH, 6)[0]
    for name, values in ragged.items():
        assert (values - expected[name]).norm() <= 0.03 * (expected[name] - start[name]).norm()


def _resumes(folder):
    for layout, options in [
        ("single", {"codec": "dynamic"}),
        ("sharded", {"codec": "lattice4"}),
        ("sharded", {"dtype": torch.bfloat16, "master_weights": True, "offload": True}),
    ]:
        expected, _ = _leg(BOTH, 3, None, folder / "all", layout, [0, 1, 2], **options)
        _leg(BOTH, 3, None, folder / "first", layout, [0, 1], **options)
        with _reading() as sizes:
            resumed, lines = _leg(BOTH, 3, folder / "first", folder / "all", layout, [2], **options)
        assert_identical(resumed, expected)
        assert not lines
    assert 0 < max(sizes) <= 151 * 67, "a rank reads only its own rows"


@contextlib.contextmanager
def _reading():
    sizes, read = [], sharded_read.StoredTensor.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sharded_read.StoredTensor,
            "read",
            lambda s, a, b: (sizes.append(b - a), read(s, a, b))[1],
        )
        yield sizes


def test_shards_that_end_inside_blocks_resume_exactly_on_the_same_ranks(on_devices, tmp_path):
    on_devices(_resumes, 2, tmp_path)


def _midway():
    for cls in (torch.optim.AdamW, shardq8.AdamW8bit):
        modules = Weights(ALIGNED), Weights(ALIGNED)
        optimizers = [cls(module.parameters(), lr=0.01) for module in modules]
        for module, optimizer, stage in zip(modules, optimizers, (1, 3), strict=True):
            train(module, optimizer, 2)
            train(
                *shardq8.shard(
                    module, optimizer, stage, codec="fp32" if cls is torch.optim.AdamW else None
                ),
                1,
                2,
            )
        assert_identical(*map(whole, modules))


def _from_meta():
    largest = []

    class Counting(Block):
        def reset_parameters(self):
            real = [p for p in module.parameters() if not p.is_meta and not dtensor.is_dtensor(p)]
            largest.extend([sum(param.numel() for param in real)] if real else [])  # or a rehearsal
            nn.init.constant_(self.linear.bias, 0.25)

    with torch.device("meta"):
        module = Tied()
        module.blocks = nn.ModuleList(Counting() for _ in range(3))
    # It runs last, and reaches into a block that is already sharded.
    module.reset_parameters = lambda: nn.init.eye_(module.blocks[0].linear.weight)
    optimizer = torch.optim.AdamW(old := list(module.parameters()))
    model, _ = shardq8.shard(module, optimizer, 3, **_on_device())
    assert module.head.weight is module.embedding.weight
    if dist.get_world_size() > 1:
        assert largest == [sum(param.numel() for param in Block().parameters())] * 3
        assert all(before in {now} for before, now in zip(old, module.parameters(), strict=True))
    weights = whole(module)
    assert weights["blocks.0.linear.weight"].equal(torch.eye(70))
    assert (weights["blocks.2.linear.bias"] == 0.25).all()
    assert weights["blocks.1.linear.weight"].std() == pytest.approx((3 * 70) ** -0.5, rel=0.05)
    _steps(model, optimizer, range(2))
    assert all(values.isfinite().all() for values in whole(module).values())


class Experts(nn.Module):
    """Each rank uses another of the two."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return (self.first, self.second)[dist.get_rank()](x)


def _unused_on_one_rank():
    module, results = nn.Sequential(Experts(), Experts()).to(ranks.device()), []
    for stage in (1, 3):
        copied = copy.deepcopy(module)
        optimizer = torch.optim.SGD(copied.parameters(), lr=0.1)
        options = {"find_unused_parameters": True} if stage == 1 else {}
        model, _ = shardq8.shard(copied, optimizer, stage, **options)
        model(torch.full((8,), dist.get_rank() + 1.0, device=ranks.device())).sum().backward()
        optimizer.step()
        results.append(whole(copied))
    torch.testing.assert_close(*results)


def _refusals():
    def refused(message, module=None, cls=torch.optim.AdamW, **options):
        module = module or Tied()
        with pytest.raises(ValueError, match=message):
            shardq8.shard(module, cls(module.parameters()), **{"stage": 3} | options)
        return module

    for message, options in [
        ("step_in_backward=True needs stage=2", {"step_in_backward": True}),
        ("compress=True needs stage=2", {"compress": True}),
        ("has no 'static_graph'", {"static_graph": True}),
        ("has no 'bucket_cap_mb'", {"bucket_cap_mb": 1}),
        ("blocks needs stage=3", {"stage": 2, "blocks": Block}),
        ("blocks='layers.*' matches no module", {"blocks": "layers.*"}),
        ("would shard nothing", {"shard_size": 1}),
        ("matches no parameter", {"fp32_state": "nothing"}),
        ("lattice4.* is nadam", {"cls": torch.optim.NAdam, "codec": "lattice4"}),
    ]:
        assert not any(map(dtensor.is_dtensor, refused(message, **options).parameters()))
    refused("no reset_parameters", Weights(ALIGNED).to("meta"))
    (positions := nn.Module()).register_buffer("table", torch.ones(3, device="meta"), False)
    refused("no reset_parameters.*init_empty_weights", nn.Sequential(nn.Linear(3, 3), positions))
    for dtype in (torch.bool, torch.float32):
        with torch.device("meta"):
            (masked := Tied()).blocks[0].linear.register_buffer("mask", torch.ones(3, dtype=dtype))
        refused("Nothing fills the buffer 'mask' of Linear", masked)
    refused("meta device.*use stage=3", Tied().to("meta"), stage=2)
    module = Tied()
    shardq8.shard(module, torch.optim.AdamW(module.parameters()), 3, **_on_device())
    refused("cannot be undone", module, stage=1)


def _setting_up():
    _midway()
    _from_meta()
    if dist.get_world_size() > 1:
        _refusals()
        _unused_on_one_rank()


def test_a_model_may_come_trained_or_from_the_meta_device(on_devices):
    on_devices(_setting_up, 2)
    on_devices(_from_meta, 1)


def test_blocks_are_the_outermost_repeated_modules_that_share_no_weight():
    module = Tied()
    assert find_blocks(module, None) == find_blocks(module, ["blocks.*"]) == list(module.blocks)
    assert find_blocks(module, []) == []
    inner = [part for block in module.blocks for part in (block.linear, block)]
    assert find_blocks(module, [Block, nn.Linear]) == inner
    module.blocks[2].linear.weight = module.blocks[1].linear.weight
    module.blocks.append(module.blocks[0])
    assert find_blocks(module, None) == [module.blocks[0]]
    stages = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    assert find_blocks(stages, None) == [*stages[0], *stages[1]]
    normed = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)) for _ in "ab"))
    assert find_blocks(normed, None) == list(normed)  # each has a class of its own
