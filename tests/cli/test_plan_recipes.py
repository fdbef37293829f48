"""`shardq8 plan` follows the blocks in a model's file, and the way that the job trains."""

import contextlib
import io
import json

import pytest
import torch
from torch import nn

import shardq8
from benchmarks import host_cost
from shardq8.cli import main
from shardq8.parallel.blocks import find_blocks
from tests import pretend_gpu, ranks
from tests.pretend_gpu import hollow_host

RANKS, WIDTH, DEPTH = 4, 2048, 6
BLOCK, TABLE = [(WIDTH, WIDTH)] * 8, [(8 * WIDTH, WIDTH)]


def _plan(path, *flags):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        assert main(["plan", str(path), "--memory=80GiB", "--json", *flags]) == 0
    report = json.loads(printed.getvalue())
    return report, {each["name"]: each for each in report["settings"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = host_cost.hollow_model([TABLE, TABLE], torch.bfloat16)
        self.layers = host_cost.hollow_model([BLOCK] * DEPTH, torch.bfloat16)

    def forward(self, inputs):
        return self.head(self.layers(self.embed(inputs)))


def _peaks(recipes):
    """Returns the weights' shapes, and the card's peak under each recipe."""
    peaks = []
    for options, passes in recipes:
        ranks.free_dropped_models("cuda")
        before, net = torch.cuda.memory_allocated(), Net()
        shapes = {name: list(param.shape) for name, param in net.named_parameters()}
        with hollow_host.untouched():
            model, optimizer = shardq8.shard(net, torch.optim.AdamW(net.parameters()), **options)
            inputs = torch.empty((), device="cuda", requires_grad=True)
            for _ in range(2):
                with pretend_gpu.watch() as seen:
                    for _ in range(passes):
                        model(inputs).backward(inputs.detach())
                    optimizer.step()
                    optimizer.zero_grad()
        peaks.append(seen.peak_bytes[0] - before)
        del net, model, optimizer
    return shapes, peaks


@pytest.mark.nccl
def test_a_model_of_few_blocks_and_large_embeddings(tmp_path):
    recipes = {
        ("stage 3", ""): ({"stage": 3}, 1),
        ("stage 3", "--master-weights --accumulates"): ({"stage": 3, "master_weights": True}, 3),
        ("stage 2", "--master-weights --accumulates"): ({"stage": 2, "master_weights": True}, 3),
        ("stage 3, offload all", ""): ({"stage": 3, "offload": "all"}, 1),
    }
    shapes, peaks = ranks.run_hollow(_peaks, RANKS, list(recipes.values()))
    header = json.dumps({name: {"dtype": "BF16", "shape": each} for name, each in shapes.items()})
    (path := tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    for (name, flags), peak in zip(recipes, peaks, strict=True):
        planned = _plan(path, f"--ranks={RANKS}", *flags.split())[1][name]["device_bytes"]
        assert 0.75 * planned < peak <= planned, (name, flags)


def _block():
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))


@pytest.mark.parametrize("layout", ["safetensors", "single", "sharded"])
@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(8, 8),
        nn.Sequential(nn.Embedding(99, 8), nn.Sequential(*(_block() for _ in range(11)))),
        nn.Transformer(8, 2, 2, 3, 16, batch_first=True),
    ],
    ids=["no blocks", "nested", "two stacks"],
)
def test_a_file_shows_the_blocks_that_stage_3_finds(model, layout, tmp_path):
    shardq8.save(tmp_path / "a", model, layout=layout)
    sizes = [sum(p.nbytes for p in block.parameters()) for block in find_blocks(model, None)]
    outside = sum(p.nbytes for p in model.parameters()) - sum(sizes)
    report, _ = _plan(tmp_path / "a")
    assert report["blocks"] == len(sizes)
    assert report["gathered_bytes"] == 4 * max(sizes, default=0) + 2 * outside


def test_master_weights_add_corrections_and_with_accumulation_fp32_gradients():
    def added(*flags, dtype="bf16"):
        """Returns each setting's further bytes for each of a rank's weights, on card and host."""
        plain, other = (_plan("4B", "--ranks=4", "--dtype", dtype, *f)[1] for f in ((), flags))
        sizes = "device_bytes", "host_bytes"
        return {n: [(other[n][size] - plain[n][size]) / 1e9 for size in sizes] for n in plain}

    names = "DDP", "stage 1", "stage 2", "stage 2, in backward", "stage 3"
    names += "stage 3, offload", "stage 3, offload all"
    for flags, expected in {
        "--master-weights": [[0, 0], [2, 0], [2, 0], [2, 0], [2, 0], [0, 2], [0, 2]],
        "--accumulates": [[0, 0], [0, 0], [0, 0], [2, 0], [0, 0], [0, 0], [0, 0]],
        "--master-weights --accumulates": [[0, 0], [2, 0], [4, 0], [6, 0], [4, 0], [2, 2], [0, 4]],
    }.items():
        assert list(map(added(*flags.split()).get, names)) == expected, flags
    assert all(each == [0, 0] for each in added("--master-weights", dtype="fp32").values())
    line = _plan("1B", "--dtype=bf16", "--master-weights")[0]["strategy"]
    assert line == "ShardQ8Strategy(master_weights=True)"
