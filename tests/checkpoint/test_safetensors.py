"""The safetensors layout for models of any kind: its bytes, its memory and its failures."""

import errno
import json
import os
import random
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, load_file
from torch import nn

import shardq8
from benchmarks import measure
from shardq8.checkpoint.format import model_folder
from shardq8.checkpoint.store import atomic
from shardq8.cli import convert, main
from tests import ranks
from tests.checkpoint import s3
from tests.checkpoint.common import full_disk
from tests.models import assert_identical

INDEX = "model.safetensors.index.json"


def export(path, model, size="5GB"):
    shardq8.save(path, model, layout="safetensors", max_shard_size=size)


def exported(folder):
    """Reads it with the safetensors package, in the order in which transformers looks."""
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    listed = json.loads((folder / INDEX).read_text())["weight_map"]
    files = {name: load_file(folder / name) for name in set(listed.values())}
    assert sum(map(len, files.values())) == len(listed)
    return {name: files[file][name] for name, file in listed.items()}


def _weights(module):
    with shardq8.gathered(module):
        return {name: each.to("cpu", copy=True) for name, each in module.state_dict().items()}


def _sharded(module, stage=3, **options):
    module.to(ranks.device())
    return shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage, **options)


def _random_model(chance):
    """Its weights may have fewer rows than there are ranks, none at all, or no dimensions."""
    model = nn.Module()
    for number in range(chance.randint(1, 6)):
        shape = [chance.choice([0, 1, 1, 2, 3, 7, 19]) for _ in range(chance.randint(0, 3))]
        dtype = chance.choice([torch.float32, torch.bfloat16])
        model.register_parameter(f"w{number}", nn.Parameter(torch.randn(shape).to(dtype)))
    model.layer = nn.Linear(5, 11)
    model.tied = model.layer.weight
    model.register_buffer("mask", torch.rand(3, 5).t() > 0.5)
    model.register_buffer("count", torch.tensor(7))
    return model


def _random_exports(folder, options, seeds=10):
    for seed in range(seeds):
        torch.manual_seed(seed)
        module = _random_model(chance := random.Random(seed))
        expected = {name: each.clone() for name, each in module.state_dict().items()}
        model, _ = _sharded(module, **options)
        most = chance.choice([1, 300, 10**6])
        with mock.patch.object(model_folder, "CHUNK_BYTES", chance.choice([200, 1 << 20])):
            export(folder, model, most)  # over the last one, with other numbers of files
        assert_identical(exported(folder), expected)
        for file in folder.glob("*.safetensors"):
            held = load_file(file).values()
            assert sum(each.nbytes for each in held) <= most or len(held) == 1
        names = os.listdir(folder)
        assert names == ["model.safetensors"] or f"-of-{len(names) - 1:05}." in min(names)


@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"shard_size": 2})])
def test_any_stage_3_weights_come_out_bit_for_bit(size, options, tmp_path):
    ranks.run(_random_exports, size, tmp_path, options)


def _step(model, optimizer):
    model(torch.randn(4, 64, device=ranks.device())).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _between_steps(folder):
    _random_exports(folder / "random", {}, seeds=4)
    for stage in (1, 2, 3):
        results = []
        for exports in (True, False):
            torch.manual_seed(0)
            module = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
            _step(*(job := _sharded(module, stage)))
            if exports:
                export(folder / f"{stage}-{dist.get_rank()}", job[0], "20KB")
                assert_identical(exported(folder / f"{stage}-0"), _weights(module))
            _step(*job)
            results.append(_weights(module))
        assert_identical(*results)


def test_it_exports_between_steps_at_every_stage(on_devices, tmp_path):
    on_devices(_between_steps, 2, tmp_path)


def _failures(folder):
    old, new = (_sharded(nn.Linear(200, 200))[0] for _ in range(2))
    export(folder, old)
    (folder / "tokenizer.json").write_text("mine")
    with full_disk(20000), pytest.raises(OSError, match=str(folder)) as caught:
        export(folder, new)
    assert caught.value.errno == errno.EFBIG
    with pytest.raises(ValueError, match="like '5GB', not 'large'"):
        export(folder, new, "large")
    with pytest.raises(ValueError, match="weights alone"):
        shardq8.save(folder, new, layout="safetensors", extra={"step": 1})
    for layout, error in (("single", NotADirectoryError), ("sharded", FileExistsError)):
        shardq8.save(folder.parent / layout, new, layout=layout)
        with pytest.raises(error, match="Choose another path"):
            export(folder.parent / layout, old)
        with pytest.raises(FileExistsError, match="other files"):
            shardq8.save(folder, new, layout=layout)
    if dist.get_rank() == 1:
        new.module.register_state_dict_post_hook(lambda _, state, *__: state.clear())
    with pytest.raises(RuntimeError, match="Ranks 0 and 1 differ in the weight 'weight'"):
        export(folder, new)
    assert sorted(os.listdir(folder)) == ["model.safetensors", "tokenizer.json"]
    assert_identical(exported(folder), _weights(old.module))

    large, _ = _sharded(nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 4096)))
    measure.return_freed_memory()
    with mock.patch.object(model_folder, "CHUNK_BYTES", 1 << 20):
        peak = measure.Peak()
        export(folder, large)
    assert peak.bytes() < 16 << 20  # a weight has 64 MiB


def test_a_failure_raises_on_every_rank_and_no_rank_holds_a_whole_weight(tmp_path):
    ranks.run(_failures, 2, tmp_path / "model")


def _killed(folder, point):
    torch.manual_seed(1)
    model, calls, publish = _sharded(nn.Linear(64, 64))[0], iter(range(100)), atomic.publish

    def publish_or_die(*places):
        if next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)
        publish(*places)

    with mock.patch.object(atomic, "publish", publish_or_die), pytest.raises(RuntimeError):
        export(folder, model, 1)


@pytest.mark.parametrize(("point", "seed"), [(0, 0), (2, 1)])
def test_a_kill_leaves_one_whole_model_and_the_next_save_tidies_up(point, seed, tmp_path):
    torch.manual_seed(0)
    export(folder := tmp_path / "model", nn.Linear(64, 64), 1)
    assert ranks.run(_killed, 2, folder, point, may_die=True)[0] is None
    shardq8.save(tmp_path / "neighbour", nn.Linear(1, 1))  # it clears what the kill left
    torch.manual_seed(seed)
    assert_identical(exported(folder), dict(nn.Linear(64, 64).state_dict()))
    export(folder, nn.Linear(64, 64))
    assert [each.name for each in sorted(tmp_path.rglob("*"))] == [
        *("model", "model.safetensors", "neighbour")
    ]


@pytest.mark.parametrize("has_links", [True, False])
def test_two_jobs_never_mix_their_files(has_links, tmp_path):
    first, second, third = (nn.Linear(8, 8) for _ in range(3))
    export(tmp_path, first, 1)
    (tmp_path / INDEX).chmod(0o600)
    other, publish = threading.Thread(target=export, args=(tmp_path, third, 1)), atomic.publish

    def overtaken(draft, target):
        publish(draft, target)
        if "00001-of" in target.name and other.ident is None:
            other.start()
            other.join(0.5)  # without the lock it would be done by then

    link = os.link if has_links else mock.Mock(side_effect=PermissionError)
    with mock.patch.object(atomic, "publish", overtaken), mock.patch("os.link", link):
        export(tmp_path, second, 1)
        other.join()
    assert_identical(exported(tmp_path), dict(third.state_dict()))
    assert len(os.listdir(tmp_path)) == 3
    assert (tmp_path / INDEX).stat().st_mode & 0o777 == 0o600


def test_on_s3_it_copies_only_over_older_files(s3_folder, tmp_path):
    fs = s3.connect()
    fs.pipe(f"{s3_folder}/tokenizer.json", b"mine")
    for turn, (size, is_copied) in enumerate([(1, False), (1, True), ("1GB", False), (1, False)]):
        with mock.patch.object(fs, "cp_file", wraps=fs.cp_file) as copy:
            export(s3_folder, model := nn.Linear(8, 8), size)
        assert any("-of-" in call.args[1] for call in copy.call_args_list) == is_copied
        fs.get(f"{s3_folder}/", str(folder := tmp_path / str(turn)), recursive=True)
        assert_identical(exported(folder), dict(model.state_dict()))
        assert len(os.listdir(folder)) == (4 if size == 1 else 2)
        assert (folder / "tokenizer.json").read_text() == "mine"


def test_what_safetensors_cannot_hold_is_named(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="cannot hold 'graph'"):
        export(tmp_path / "out", model)
    with pytest.raises(TypeError, match="cannot hold 'weight'"):
        export(tmp_path / "out", nn.Linear(2, 2, device="meta"))
    assert not os.listdir(tmp_path)


def _convert(*arguments):
    return main(["convert", *map(str, arguments), "--to", "safetensors"])


def test_convert_takes_off_the_prefix_of_what_a_lightning_module_wholly_wraps(tmp_path, capsys):
    inner, head = (dict(nn.Sequential(nn.Linear(2, 2)).state_dict()) for _ in range(2))
    wrapped = {f"net._orig_mod.{name}": each for name, each in inner.items()}
    both = wrapped | {f"head.{name}": each for name, each in head.items()}
    source, out = tmp_path / "last.ckpt", tmp_path / "out"
    for weights, options, expected in [
        (wrapped, [], inner),
        (wrapped, ["--submodule", "."], {f"net.{name}": each for name, each in inner.items()}),
        (both, [], {name.replace("_orig_mod.", ""): each for name, each in both.items()}),
        (both, ["--submodule", "head", "--max-shard-size", "1"], head),
    ]:
        torch.save({"state_dict": weights, "pytorch-lightning_version": "2.6"}, source)
        assert _convert(source, out, "--force", *options) == 0
        assert_identical(exported(out), expected)
    assert _convert(source, out) == _convert(source, tmp_path / "new", "--submodule", "ne") == 1
    assert main(["convert", str(source), str(out), "--to=single", "--submodule=net"]) == 1
    exists, unknown, misplaced = capsys.readouterr().err.splitlines()
    assert "--force" in exists
    assert "takes 'net', 'head'" in unknown
    assert "need --to safetensors" in misplaced


def test_convert_holds_little_of_a_large_checkpoint(tmp_path):
    model = nn.Embedding(1 << 16, 1 << 10)
    shardq8.save(tmp_path / "ckpt", model, layout="sharded")
    (peak,) = ranks.run(_peak_of_convert, 1, tmp_path / "ckpt", tmp_path / "out")
    assert peak < model.weight.nbytes * 3 // 4
    assert exported(tmp_path / "out")["weight"].equal(model.weight)


def _peak_of_convert(source, out):
    measure.return_freed_memory()
    peak = measure.Peak()
    assert _convert(source, out) == 0
    return peak.bytes()


def test_convert_starts_again_if_the_checkpoint_is_replaced(tmp_path):
    first, second, write = nn.Linear(8, 8), nn.Linear(8, 8), model_folder.write
    shardq8.save(tmp_path / "ckpt", first, layout="sharded")
    saves = [second]

    def overtaken(*arguments):
        if saves:
            shardq8.save(tmp_path / "ckpt", saves.pop(), layout="sharded")
        write(*arguments)

    with mock.patch.object(model_folder, "write", overtaken):
        assert _convert(tmp_path / "ckpt", tmp_path / "out") == 0
    assert_identical(exported(tmp_path / "out"), dict(second.state_dict()))


def test_convert_goes_from_a_url_to_a_url_by_way_of_the_disk(s3_folder):
    fs, model = s3.connect(), nn.Linear(8, 8)
    shardq8.save(f"{s3_folder}/last.ckpt", model)
    with (
        mock.patch.object(convert, "MOST_DOWNLOAD_BYTES", 100),
        mock.patch("os.memfd_create", side_effect=MemoryError, create=True),
    ):
        assert _convert(f"{s3_folder}/last.ckpt", f"{s3_folder}/out") == 0
    assert_identical(load(fs.cat(f"{s3_folder}/out/model.safetensors")), dict(model.state_dict()))
