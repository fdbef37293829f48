import builtins
import json
import os
import threading
from unittest import mock

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import shardq8
from shardq8.checkpoint.format import sharded_write
from tests import ranks
from tests.checkpoint.common import both_layouts, sharded_run, snapshot
from tests.kernels.cases import ELEMENTWISE
from tests.models import Awkward, assert_identical, train


def _hop(source, target, layout, steps, codec):
    model, optimizer = sharded_run(0 if source else 2, seed=bool(source), codec=codec)
    done = shardq8.load(source, model, optimizer) if source else 2
    train(model, optimizer, steps, first=done)
    shardq8.save(target, model, optimizer, layout, done + steps)
    fresh = sharded_run(1, codec=codec)[1]
    assert shardq8.state_size(optimizer) == shardq8.state_size(fresh)


@pytest.mark.keeps_ranks
@both_layouts
@pytest.mark.parametrize(("steps", "codec"), [(0, "lattice"), (1, "lattice"), (1, "dynamic")])
def test_a_chain_of_world_sizes_ends_on_the_bits_of_an_unbroken_run(
    on_ranks, layout, steps, codec, tmp_path
):
    source = None
    for size in (2, 3, 1, 4):
        on_ranks(_hop, size, source, tmp_path / f"{size}", layout, steps, codec)
        source = tmp_path / f"{size}"
    on_ranks(_ends_as_if_unbroken, 1, source, steps, codec)


def _ends_as_if_unbroken(source, steps, codec):
    model, optimizer = sharded_run(seed=1, codec=codec)
    done = shardq8.load(source, model, optimizer)
    assert done == 2 + 4 * steps
    train(model, optimizer, 1, first=done)
    unbroken, expected = sharded_run(done + 1, codec=codec)
    assert_identical(model.state_dict(), unbroken.state_dict())
    assert_identical(optimizer.state_dict(), expected.state_dict())


def _every_rule(folder, loading):
    for name, cls in (ELEMENTWISE | {"lattice4": shardq8.AdamW8bit}).items():
        options = {"momentum": 0.9} if name in ("sgd", "lars", "rmsprop") else {}
        options |= {"codec": name} if name == "lattice4" else {}
        runs = []
        for seed in (0, 1):
            torch.manual_seed(seed)
            module = Awkward()
            runs.append(shardq8.shard(module, cls(module.parameters(), lr=0.01, **options)))
        unbroken, resumed = runs
        train(*unbroken, 2)
        if loading:
            shardq8.load(folder / name, *resumed)
            for run in runs:
                train(*run, 2, first=2)
            assert_identical(snapshot(*resumed), snapshot(*unbroken))
        else:
            shardq8.save(folder / name, *unbroken, "sharded")


def test_every_rule_resumes_on_another_world_size(tmp_path):
    ranks.run(_every_rule, 2, tmp_path, False)
    ranks.run(_every_rule, 3, tmp_path, True)


def _bytes_moved(path):
    model, optimizer = sharded_run(1)
    shardq8.save(path, model, optimizer, "sharded")
    with mock.patch("os.preadv", side_effect=os.preadv) as read:
        shardq8.load(path, model, optimizer)
    return sum(len(buffer) for call in read.call_args_list for buffer in call.args[1])


def test_a_rank_writes_and_reads_only_its_share(tmp_path):
    read = ranks.run(_bytes_moved, 4, tmp_path / "ckpt")
    written = [file.stat().st_size for file in sorted((tmp_path / "ckpt").glob("rank-*"))]
    assert max(written) < 0.3 * sum(written)
    assert read == written


def _save(path, layout):
    shardq8.save(path, *sharded_run(2), layout)


def test_a_reader_written_from_the_specification_finds_the_single_layouts_tensors(tmp_path):
    for layout in ("single", "sharded"):
        ranks.run(_save, 3, tmp_path / layout, layout)
    folder = tmp_path / "sharded"
    manifest = json.loads((folder / "manifest.json").read_text())["content"]
    files = [safetensors.torch.load_file(folder / file["name"]) for file in manifest["files"]]

    def resolve(node):
        if isinstance(node, dict) and "__shardq8_tensor__" in node:
            key = node["__shardq8_tensor__"]
            tensor = manifest["tensors"][key]
            pieces = sorted(tensor["pieces"], key=lambda piece: piece["start"])
            parts = [files[piece["file"]][f"{key}@{piece['start']}"] for piece in pieces]
            return torch.cat(parts or [torch.empty(0)]).view(tensor["shape"])
        if isinstance(node, dict):
            return {key: resolve(value) for key, value in node.items()}
        return [resolve(value) for value in node] if isinstance(node, list) else node

    rest = torch.load(folder / manifest["rest"]["name"], weights_only=True)
    assert_identical(resolve(rest), torch.load(tmp_path / "single", weights_only=True))


def _background(path):
    model, optimizer = sharded_run(2)
    before, extra = snapshot(model, optimizer), {"seen": torch.zeros(2)}
    may_write, write = threading.Event(), sharded_write.write
    with mock.patch.object(sharded_write, "write", lambda *a: (may_write.wait(60), write(*a))):
        done = shardq8.save(path, model, optimizer, "sharded", extra, background=True)
    train(model, optimizer, 2, first=2)
    model.module.counter += 1
    extra["seen"] += 1
    assert not done.done()
    may_write.set()
    train(model, optimizer, 5, first=4)  # collectives of two threads must not mix
    done.result()
    assert_identical(shardq8.load(path, model, optimizer), {"seen": torch.zeros(2)})
    assert_identical(snapshot(model, optimizer), before)


def test_a_background_save_holds_the_moment_of_the_call(on_ranks, tmp_path):
    on_ranks(_background, 2, tmp_path / "ckpt")


def _round_trips(path, layout):
    for steps in (1, 2):  # the second overwrites
        saved = sharded_run(steps)
        shardq8.save(path, *saved, layout)
        loaded = sharded_run(seed=1)
        shardq8.load(path, *loaded)
        for run in (saved, loaded):
            train(*run, 1, first=steps)
        assert_identical(snapshot(*loaded), snapshot(*saved))


@both_layouts
@pytest.mark.parametrize(
    "name", ["a[1]*?.ckpt", "é $(x) ';\n::y", "-" + "n" * 250, "w.safetensors"]
)
def test_a_name_is_only_text(layout, name, tmp_path):
    (tmp_path / "a1x.ckpt").write_text("a neighbour")
    _round_trips(tmp_path / name, layout)
    assert sorted(os.listdir(tmp_path)) == sorted([name, "a1x.ckpt"])


@both_layouts
@pytest.mark.parametrize("name", ["last.ckpt", "a[1]*.ckpt"])
def test_paths_go_through_fsspec(layout, name, tmp_path):
    with mock.patch.object(builtins, "open", side_effect=open) as opened:
        _round_trips(f"memory://{tmp_path.name}/{name}", layout)
    assert not any(tmp_path.name in str(call) for call in opened.call_args_list)
    assert (
        len(fsspec.filesystem("memory").find(tmp_path.name)) == {"single": 1, "sharded": 3}[layout]
    )


def _several_optimizers(path, layout):
    def build(seed):
        torch.manual_seed(seed)
        module = Awkward()
        params = list(module.parameters())
        return shardq8.shard(module, [torch.optim.AdamW(params[:2]), torch.optim.Adam(params[2:])])

    saved, loaded = build(0), build(1)
    for optimizer in saved[1]:
        train(saved[0], optimizer, 1)
    shardq8.save(path.with_name(f"{dist.get_rank()}"), *saved, layout)  # rank 0's path counts
    shardq8.load(path.with_name("0"), *loaded)
    for model, optimizers in (saved, loaded):
        for optimizer in optimizers:
            train(model, optimizer, 1, first=1)
    assert_identical(loaded[0].state_dict(), saved[0].state_dict())
    with pytest.raises(shardq8.CheckpointError, match="2 optimizers, and there are 1"):
        shardq8.load(path.with_name("0"), loaded[0], loaded[1][0])


@both_layouts
def test_several_optimizers(layout, tmp_path):
    ranks.run(_several_optimizers, 2, tmp_path / "ckpt", layout)


@pytest.mark.parametrize("suffix", ["", "_state_dict"])
def test_a_plain_loops_torch_checkpoint_resumes(suffix, tmp_path):
    module, loaded = Awkward(), sharded_run(seed=1, codec="fp32")
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.1)
    train(module, optimizer, 2)
    parts = {f"model{suffix}": module.state_dict(), f"optimizer{suffix}": optimizer.state_dict()}
    torch.save(parts | {"epoch": 3}, tmp_path / "ckpt")
    assert shardq8.load(tmp_path / "ckpt", *loaded) == {"epoch": 3}
    for run in ((module, optimizer), loaded):
        train(*run, 1, first=2)
    torch.testing.assert_close(loaded[0].module.state_dict(), module.state_dict())


@both_layouts
def test_what_load_returns_outlives_the_file(layout, tmp_path):
    model, optimizer = sharded_run(1)
    shardq8.save(tmp_path / "ckpt", model, optimizer, layout, torch.ones(50000))
    extra = shardq8.load(tmp_path / "ckpt", model, optimizer)
    before = snapshot(model, optimizer)
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        with file.open("r+b") as handle:
            handle.write(bytes(file.stat().st_size))
    assert extra.sum() == 50000
    assert_identical(snapshot(model, optimizer), before)
