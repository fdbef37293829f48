"""Each rank reads only its own rows of pretrained weights, and holds little more."""

import contextlib
import itertools
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

import shardq8
from benchmarks import measure
from benchmarks import pretrained as benchmark
from shardq8.checkpoint.store.location import Location
from tests import ranks
from tests.checkpoint import s3
from tests.checkpoint.pretrained.common import (
    MODELS,
    build,
    bytes_read,
    from_pretrained,
    logits_of,
    on_rank_zero,
    sharded,
    tables_of_contents,
    whole_weights,
)
from tests.models import assert_identical

pytestmark = pytest.mark.keeps_ranks


def _loads_like_from_pretrained(root, names):
    for name, lower in zip(names, itertools.cycle([(1, 2), (2, 1)])):
        theirs = from_pretrained(name, root / name)
        for stage, is_sharded_first in [(3, False), (3, True), (lower[0], False), (lower[1], True)]:
            module = build(name, "cpu" if stage < 3 and is_sharded_first else "meta")
            if is_sharded_first:
                model, optimizer = sharded(module, stage)
            with bytes_read() as sizes:
                shardq8.load(root / name, model if is_sharded_first else module)
                if not is_sharded_first:
                    model, optimizer = sharded(module, stage)
            held = [p.to_local() if stage == 3 else p for p in module.parameters()]
            assert sum(sizes) == 2 * sum(map(torch.numel, held)) + tables_of_contents(root / name)
            assert isinstance(optimizer, shardq8.AdamW8bit)
            assert_identical(whole_weights(module), dict(theirs.state_dict()))
            if name != "mixtral" or ranks.device().type == "cpu":  # its kernel needs a real GPU
                torch.testing.assert_close((logits := logits_of(model)).cpu(), logits_of(theirs))
                logits.square().mean().backward()
                optimizer.step()


def test_models_load_as_in_from_pretrained_and_each_rank_reads_its_rows(run_ranks, folders):
    run_ranks(_loads_like_from_pretrained, 2, folders, list(MODELS))


@pytest.mark.nccl
def test_on_gpus(run_ranks, folders):
    run_ranks(_loads_like_from_pretrained, 2, folders, ["llama", "mixtral"], transport="nccl")


def _partly_cached(chance, miss_rate):
    """Makes some reads that must not wait for the disk fail or stop short, as Linux does."""
    read = os.preadv

    def reading(file, buffers, offset, *flags):
        if not flags or chance.random() >= miss_rate:
            return read(file, buffers, offset, *flags)
        if chance.random() < 0.5:
            raise BlockingIOError
        return read(file, [buffers[0][:-1]], offset, *flags)

    return mock.patch("os.preadv", reading)


def _any_tensors_load(folder):
    chance = random.Random(0)
    torch.manual_seed(0)
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for turn in range(12):
        shapes = [[chance.randint(0, 7) for _ in range(chance.randrange(4))] for _ in range(5)]
        saved = {
            str(at): torch.randn(shape).to(chance.choice(dtypes))
            for at, shape in enumerate([*shapes, [3, 9]])
        }
        path, dtype, is_sharded_first = folder / str(turn), chance.choice(dtypes[:3]), turn % 4 < 2
        if turn % 2:  # a torch file may hold views
            saved["5"] = saved["5"].t()[1:]
        on_rank_zero(torch.save if turn % 2 else save_file, saved, path)
        with torch.device("cpu" if is_sharded_first else "meta"):
            module = nn.ParameterList(
                torch.zeros(each.shape, dtype=dtype) for each in saved.values()
            )
        if is_sharded_first:
            sharded(module)
        with (
            mock.patch("shardq8.checkpoint.format.pretrained._LOCAL_REQUEST_BYTES", 24),
            mock.patch("shardq8._on_disk._CACHED_BYTES", 16),
            _partly_cached(random.Random(turn), miss_rate=turn % 3 / 3),
            bytes_read() as sizes,
        ):
            shardq8.load(path, module)
            if not is_sharded_first:
                sharded(module)
        assert len(sizes) > 3, "the rows are read from the file, and not from a loaded copy"
        assert_identical(
            whole_weights(module), {name: each.to(dtype) for name, each in saved.items()}
        )


def test_any_shapes_and_dtypes_load_from_either_kind_of_file(run_ranks, tmp_path):
    run_ranks(_any_tensors_load, 2, tmp_path)


def _peak_memory(path):
    def blank():
        with torch.device("meta"):
            blocks = (nn.Sequential(*(nn.Linear(1024, 1024) for _ in "ab")) for _ in range(8))
            return nn.Sequential(*blocks)

    measure.return_freed_memory()
    saved = blank().state_dict().items()
    on_rank_zero(lambda: save_file({k: torch.ones(v.shape).bfloat16() for k, v in saved}, path))
    modules = blank(), blank()
    for module in modules:  # the first also pays for imports and kernels
        peak = measure.Peak()
        shardq8.load(path, module)
        sharded(module)
        shardq8.load(path, module)
    return peak.bytes() / 2**20


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs /proc")
def test_a_rank_holds_its_rows_and_at_most_a_block_more(tmp_path):
    rows, block = 32, 8  # MiB of fp32, from a bf16 file
    for peak in ranks.run(_peak_memory, 2, tmp_path / "weights"):
        assert rows <= peak <= rows + block + 3  # 3 for Python's objects and the threads


def _from_a_url(url, folder, endpoint):
    with mock.patch.dict(os.environ, endpoint):
        s3.connect("rows")
        shardq8.load(url, module := build("llama", "meta"))
        sharded(module)
    assert_identical(whole_weights(module), dict(from_pretrained("llama", folder).state_dict()))


def test_at_a_url_the_ranks_fetch_each_weight_once(run_ranks, folders, s3_requests, s3_folder):
    s3.connect().put(str(folders / "llama"), s3_folder, recursive=True)
    endpoint = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    run_ranks(_from_a_url, 2, s3_folder, folders / "llama", endpoint)
    gets = [each for each in s3_requests if each.user == "rows" and each.method == "GET"]
    fetched = sum(each.size for each in gets if each.path.endswith(".safetensors"))
    weights = 2 * build("llama", "meta").num_parameters()
    assert fetched == weights + 2 * tables_of_contents(folders / "llama")


def _ranks_that_differ(folder, root):
    model, _ = sharded(module := build("llama"))
    before = whole_weights(module)
    for other, message in [
        (root / "nothing", "ranks 0 and 1 did not"),
        (folder / "cut", "truncated"),
    ]:
        with pytest.raises(shardq8.CheckpointError, match=message):
            shardq8.load(other if dist.get_rank() else root / "llama", model)
    assert_identical(whole_weights(module), before)
    unseen = mock.patch.object(Location, "kind", return_value=None)
    with unseen if dist.get_rank() else contextlib.nullcontext():
        shardq8.load(folder / "whole.pt", model)
    expected = torch.load(folder / "whole.pt")
    assert_identical(whole_weights(module), dict(expected))
    # As under DDP, rank 0's weights count, also where it alone has changed one.
    shardq8.load(folder / "whole.pt", module := build("llama", "meta"))
    if dist.get_rank() == 0:
        nn.init.ones_(module.lm_head.weight)
    sharded(module)
    assert_identical(whole_weights(module), {**expected, "lm_head.weight": torch.ones(67, 32)})


def test_ranks_that_see_other_files(run_ranks, folders, tmp_path):
    (tmp_path / "cut").write_bytes((folders / "gpt2/model.safetensors").read_bytes()[:-1])
    torch.save(build("llama").state_dict(), tmp_path / "whole.pt")
    run_ranks(_ranks_that_differ, 2, tmp_path, folders)


def _sharding_after_a_failed_read(folder):
    shardq8.load(folder, module := build("llama", "meta"))
    read, inode = os.preadv, max(folder.glob("model-*")).stat().st_ino

    def failing(file, *args):
        if dist.get_rank() == 1 and os.fstat(file).st_ino == inode:
            raise OSError("the disk has failed")
        return read(file, *args)

    with mock.patch("os.preadv", failing), pytest.raises(OSError, match="the disk has failed"):
        sharded(module)
    assert not any(isinstance(param, DTensor) for param in module.parameters())
    sharded(module)
    assert_identical(whole_weights(module), dict(from_pretrained("llama", folder).state_dict()))


def test_a_read_that_fails_on_one_rank_leaves_a_model_that_can_be_sharded(run_ranks, folders):
    run_ranks(_sharding_after_a_failed_read, 2, folders / "llama")


def test_the_benchmark_runs(run_ranks, tmp_path):
    figures = run_ranks(benchmark._compare, 2, tmp_path, 0.1, 1)[0]
    assert {name for *_, name in figures} == {*benchmark.LOADS, *benchmark.EXPORTS}
