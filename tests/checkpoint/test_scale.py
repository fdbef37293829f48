"""Object storage, many tensors and many ranks."""

import gc
import os
import random
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardq8
from shardq8.checkpoint import reading
from shardq8.checkpoint.format import manifest, sharded_read
from shardq8.checkpoint.store import reader
from shardq8.cli import main
from shardq8.comm.group import Group
from tests import ranks
from tests.checkpoint import costs, s3
from tests.checkpoint.common import assert_refused, both_layouts, sharded_run, snapshot
from tests.checkpoint.recut import recut, write_manifest
from tests.models import Awkward, assert_identical, train


def test_a_job_fetches_each_byte_once_in_a_few_requests(s3_requests, s3_folder):
    for gets, read, stored in costs.on_s3(s3_requests, s3_folder, elements=3300).values():
        assert gets <= 5
        assert read == stored


def test_many_tensors_cost_no_more_opens_or_broadcasts(tmp_path):
    opens, broadcasts = costs.with_many_tensors(tmp_path, 300)
    assert 0 < opens <= 3
    assert 0 < broadcasts <= 4


def test_many_ranks_cost_a_rank_little(tmp_path):
    gathered, stats, _ = costs.among_many_ranks(tmp_path)
    assert 0 < gathered < 10**6
    assert 0 < stats < 20


@both_layouts
def test_a_mistyped_bucket_is_an_error(layout, s3_requests):
    run, fs = sharded_run(1), s3.connect()
    with pytest.raises(FileNotFoundError, match="bucket 'rnus' of s3://rnus/a.* does not exist"):
        shardq8.save("s3://rnus/a/last.ckpt", *run, layout)
    with pytest.raises(FileNotFoundError, match="bucket 'rnus'"):
        shardq8.load("s3://rnus/a/last.ckpt", *run)
    with pytest.raises(ValueError, match="names only a bucket"):
        shardq8.save("s3://runs", *run)
    assert fs.ls("", refresh=True) == ["runs"]


@both_layouts
def test_saves_and_commands_on_s3(layout, s3_folder, capsys):
    fs, path, other = s3.connect(), f"{s3_folder}/a[1]* é.ckpt", f"{s3_folder}/converted"
    for steps in (1, 2):
        shardq8.save(path, *sharded_run(steps), layout)
    assert len(fs.find(s3_folder)) == {"single": 1, "sharded": 3}[layout]
    assert main(["convert", path, other, "--to", ({"single", "sharded"} - {layout}).pop()]) == 0
    live = sharded_run(seed=1)
    with mock.patch.object(reader, "REQUEST_BYTES", 100_000):
        shardq8.load(other, *live)
    train(*live, 1, first=2)
    assert_identical(snapshot(*live), snapshot(*sharded_run(3)))

    file = max(fs.find(path), key=fs.size)
    with fs.open(file, "rb") as stream:
        content = bytearray(stream.read())
    content[len(content) // 2] ^= 1
    fs.pipe_file(file, bytes(content))
    assert_refused(path, *live, "s3://runs/.*checksum")


def _load_other_cuts(paths):
    saved, expected, chance, sizes = sharded_run(1), snapshot(*sharded_run(2)), random.Random(0), []
    for files, path in paths.items():

        def cut(size, files=files):
            starts = {0, *(chance.randrange(size) for _ in range(chance.randrange(6)))}
            return [(start, chance.randrange(files)) for start in sorted(starts)]

        shardq8.save(path, *saved, "sharded")
        if dist.get_rank() == 0:  # the others wait for it in the load
            recut(path, files, cut)
        live, hook = sharded_run(seed=1), mock.Mock(return_value=None)
        live[1].register_load_state_dict_pre_hook(hook)
        with (
            mock.patch.object(sharded_read, "_EXCHANGE_BYTES", 19_999),
            mock.patch.object(reader, "REQUEST_BYTES", 20_000),
            mock.patch.object(sharded_read, "_MOST_OPEN_FILES", 2),
            mock.patch("os.preadv", side_effect=os.preadv) as read,
        ):
            shardq8.load(path, *live)
        assert hook.call_count == 1
        train(*live, 1, first=1)
        assert_identical(snapshot(*live), expected)
        sizes.append(sum(len(buffer) for call in read.call_args_list for buffer in call.args[1]))
    return sizes


def test_any_cut_into_pieces_loads_and_each_byte_is_read_once(on_devices, tmp_path):
    paths = {files: tmp_path / str(files) for files in (1, 2, 3, 9)}
    for path, *read in zip(paths.values(), *on_devices(_load_other_cuts, 2, paths), strict=True):
        assert sum(read) == sum(file.stat().st_size for file in path.glob("rank-*"))


def _at_stage(stage, codec, steps):
    module = Awkward()
    run = shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage, codec=codec)
    train(*run, steps)
    return run


def _load_as_planned(folder):
    """Between any two stages and codecs, no rank has to go back to a file for what it lacks."""
    chance = random.Random(0)
    for turn, (before, after) in enumerate([(1, 3), (3, 3), (3, 1), (1, 1), (3, 3), (1, 3)]):
        codecs = chance.choices(["lattice", "lattice4", "dynamic", "fp32"], k=2)
        path = folder / str(turn)
        shardq8.save(path, *_at_stage(before, codecs[0], 1), "sharded")
        if dist.get_rank() == 0:
            recut(path, 2, lambda size: [(0, 1), (size // 3, 0)] if size > 2 else [(0, 1)])
        live = _at_stage(after, codecs[1], 0)
        with mock.patch.object(sharded_read, "_reread", side_effect=AssertionError(codecs)):
            shardq8.load(path, *live)
        train(*live, 1, first=1)


def test_a_load_plans_every_byte_that_it_needs(tmp_path):
    ranks.run(_load_as_planned, 2, tmp_path)


def _one_rank_reads_all(path):
    shardq8.save(path, *sharded_run(1), "sharded")
    state = reading.read(path, Group()).content["optimizer_states"][0]["state"]
    return {key: v.read(0, v.numel()) for key, v in state[0].items() if hasattr(v, "read")}


def test_a_hook_can_read_state_that_another_rank_holds(tmp_path):
    expected = sharded_run(1)[1].state_dict()["state"][0]
    for found in ranks.run(_one_rank_reads_all, 2, tmp_path / "ckpt"):
        assert found
        assert_identical(found, {key: expected[key] for key in found})


def _with_little_memory(folder):
    run = sharded_run(1)
    gc.disable()  # it would walk millions of lists again and again
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**25, resource.RLIM_INFINITY))
    for name in ("tensors", "text"):
        assert_refused(folder / name, *run, "manifest.json: it needs more host memory")


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs /proc")
def test_a_manifest_that_is_too_large_for_memory_is_refused(tmp_path):
    for name in ("tensors", "text"):
        (tmp_path / name).mkdir()
    (tmp_path / "text" / "manifest.json").write_text("[" + "[]," * 2**21 + "[]]")
    size = manifest.MOST_PIECE_BYTES
    pieces = [
        {"start": n * size, "count": size, "file": 0, "offset": n * size, "crc32": 0}
        for n in range(64)
    ]
    rest, file = (
        {"name": name, "size": 64 * size, "header_size": 0, "crc32": 0}
        for name in ("rest-0a1b2c3d.pt", "rank-0-0a1b2c3d.safetensors")
    )
    tensor = {"dtype": "U8", "shape": [64 * size], "kind": "weight", "pieces": pieces}
    write_manifest(tmp_path / "tensors", {"rest": rest, "files": [file], "tensors": {"w": tensor}})
    ranks.run(_with_little_memory, 2, tmp_path)


def test_inspect_holds_no_more_than_a_piece_at_a_time(tmp_path, capsys):
    shardq8.save(tmp_path / "ckpt", *(run := sharded_run(1)), "sharded")
    with mock.patch.object(sharded_read, "allocate", side_effect=sharded_read.allocate) as allocate:
        assert main(["inspect", str(tmp_path / "ckpt")]) == 0
    largest = max(param.nbytes for param in run[0].parameters())
    assert max(call.args[0] for call in allocate.call_args_list) == largest
