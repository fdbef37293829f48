"""Pretrained weights load as `from_pretrained` would load them, and each rank reads its rows."""

import contextlib
import copy
import itertools
import json
import os
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import accelerate
import lightning.pytorch as pl
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import shardq8
from benchmarks import measure
from benchmarks import pretrained as benchmark
from shardq8.checkpoint.store.location import Location
from tests import ranks
from tests.checkpoint import s3
from tests.models import assert_identical
from tests.optim.placement.common import logged

pytestmark = pytest.mark.keeps_ranks

_SIZES = {"vocab_size": 67, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
_T5 = {"vocab_size": 67, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 2}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {**_SIZES, "bos_token_id": 0, "eos_token_id": 0}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "decoder_start_token_id": 0}),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "mixtral": ("MixtralForCausalLM", {**_LLAMA, "num_local_experts": 3}),
}
TOKENS = torch.arange(1, 25).view(2, 12)


def _build(name, device="cpu", **changes):
    cls = getattr(transformers, MODELS[name][0])
    with torch.device(device):
        return cls(cls.config_class(**MODELS[name][1] | changes)).eval()


def _theirs(name, folder):
    return getattr(transformers, MODELS[name][0]).from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each is bf16. GPT-2's has no head and no prefix, like the real one, and Llama's an index."""
    root = tmp_path_factory.mktemp("pretrained")
    for name in MODELS:
        model = _build(name).bfloat16()
        for param in model.parameters():
            nn.init.normal_(param, std=0.1)
        saved = model.transformer if name == "gpt2" else model
        saved.save_pretrained(root / name, max_shard_size="20KB" if name == "llama" else "1GB")
    assert any(".experts.2." in name for name in load_file(root / "mixtral/model.safetensors"))
    return root


def _sharded(module, stage=3):
    if stage < 3:
        module.to(ranks.device())
    trained = [param for param in module.parameters() if param.requires_grad]
    on_gpu = {"device_ids": [ranks.device()]} if ranks.device().type == "cuda" else {}
    return shardq8.shard(module, torch.optim.AdamW(trained), stage, **on_gpu)


def _weights(module):
    with shardq8.gathered(module):
        return {name: each.to("cpu", copy=True) for name, each in module.state_dict().items()}


def _logits(model):
    return model(input_ids=TOKENS, labels=TOKENS).logits


@contextlib.contextmanager
def _bytes_read():
    sizes, read = [], os.preadv

    def counting(*args):
        sizes.append(count := read(*args))
        return count

    with mock.patch("os.preadv", counting):
        yield sizes


def _tables_of_contents(folder):
    starts = (file.read_bytes()[:8] for file in folder.glob("*.safetensors"))
    return sum(9 + int.from_bytes(start, "little") for start in starts)


def _loads_like_from_pretrained(root, names):
    for name, lower in zip(names, itertools.cycle([(1, 2), (2, 1)])):
        theirs = _theirs(name, root / name)
        for stage, is_sharded_first in [(3, False), (3, True), (lower[0], False), (lower[1], True)]:
            module = _build(name, "cpu" if stage < 3 and is_sharded_first else "meta")
            if is_sharded_first:
                model, optimizer = _sharded(module, stage)
            with _bytes_read() as sizes:
                shardq8.load(root / name, model if is_sharded_first else module)
                if not is_sharded_first:
                    model, optimizer = _sharded(module, stage)
            held = [p.to_local() if stage == 3 else p for p in module.parameters()]
            assert sum(sizes) == 2 * sum(map(torch.numel, held)) + _tables_of_contents(root / name)
            assert isinstance(optimizer, shardq8.AdamW8bit)
            assert_identical(_weights(module), dict(theirs.state_dict()))
            if name != "mixtral" or ranks.device().type == "cpu":  # its kernel needs a real GPU
                torch.testing.assert_close((logits := _logits(model)).cpu(), _logits(theirs))
                logits.square().mean().backward()
                optimizer.step()


def test_models_load_as_in_from_pretrained_and_each_rank_reads_its_rows(run_ranks, folders):
    run_ranks(_loads_like_from_pretrained, 2, folders, list(MODELS))


@pytest.mark.nccl
def test_on_gpus(run_ranks, folders):
    run_ranks(_loads_like_from_pretrained, 2, folders, ["llama", "mixtral"], transport="nccl")


class Renaming(nn.Module):
    """It loads the weights of a plain Linear, as the LoRA layers of litgpt do."""

    def __init__(self, *sizes):
        super().__init__()
        self.linear = nn.Linear(*sizes)

    def _load_from_state_dict(self, weights, prefix, *args):
        if f"{prefix}weight" in weights:
            weights[f"{prefix}linear.weight"] = weights.pop(f"{prefix}weight")
            weights[f"{prefix}linear.bias"] = weights.pop(f"{prefix}bias") * 2
        super()._load_from_state_dict(weights, prefix, *args)


def _swap_the_layers(module, weights, *_):
    weights["0.weight"], weights["1.weight"] = weights["1.weight"], weights["0.weight"]


def _on_rank_zero(write, *args):
    if dist.get_rank() == 0:
        write(*args)
    dist.barrier()


def _hooks_run(folder):
    torch.manual_seed(0)
    saved = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    weights = saved.state_dict()
    _on_rank_zero(save_file, weights, folder / "a.safetensors")
    _on_rank_zero(torch.save, weights, folder / "b.pt")
    shardq8.save(folder / "c", saved, None, "sharded")
    expected = nn.Sequential(Renaming(5, 5), Renaming(5, 5))
    expected.load_state_dict(weights)
    for path in (*sorted(folder.iterdir()), weights, None):
        for is_sharded_first in {True, path in (None, folder / "c")}:
            with torch.device("meta"):
                renaming = nn.Sequential(Renaming(5, 5), Renaming(5, 5))
                swapping = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
            swapping.register_load_state_dict_pre_hook(_swap_the_layers)
            for module in (renaming, swapping):
                if is_sharded_first:
                    _sharded(module)
                module.load_state_dict(weights) if path is None else shardq8.load(path, module)
                if not is_sharded_first:
                    _sharded(module)
            assert_identical(_weights(renaming), dict(expected.state_dict()))
            found = _weights(swapping)
            assert_identical(
                [found["0.weight"], found["1.weight"]], [weights["1.weight"], weights["0.weight"]]
            )


def test_hooks_that_rename_keys_run(run_ranks, tmp_path):
    run_ranks(_hooks_run, 2, tmp_path)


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
        _on_rank_zero(torch.save if turn % 2 else save_file, saved, path)
        with torch.device("cpu" if is_sharded_first else "meta"):
            module = nn.ParameterList(
                torch.zeros(each.shape, dtype=dtype) for each in saved.values()
            )
        if is_sharded_first:
            _sharded(module)
        with (
            mock.patch("shardq8.checkpoint.format.pretrained._LOCAL_REQUEST_BYTES", 24),
            _bytes_read() as sizes,
        ):
            shardq8.load(path, module)
            if not is_sharded_first:
                _sharded(module)
        assert len(sizes) > 3, "the rows are read from the file, and not from a loaded copy"
        assert_identical(_weights(module), {name: each.to(dtype) for name, each in saved.items()})


def test_any_shapes_and_dtypes_load_from_either_kind_of_file(run_ranks, tmp_path):
    run_ranks(_any_tensors_load, 2, tmp_path)


def _peak_memory(path):
    def build():
        with torch.device("meta"):
            blocks = (nn.Sequential(*(nn.Linear(1024, 1024) for _ in "ab")) for _ in range(8))
            return nn.Sequential(*blocks)

    measure.return_freed_memory()
    saved = build().state_dict().items()
    _on_rank_zero(lambda: save_file({k: torch.ones(v.shape).bfloat16() for k, v in saved}, path))
    modules = build(), build()
    for module in modules:  # the first also pays for imports and kernels
        peak = measure.Peak()
        shardq8.load(path, module)
        _sharded(module)
        shardq8.load(path, module)
    return peak.bytes() / 2**20


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs /proc")
def test_a_rank_holds_its_rows_and_at_most_a_block_more(tmp_path):
    rows, block = 32, 8  # MiB of fp32, from a bf16 file
    for peak in ranks.run(_peak_memory, 2, tmp_path / "weights"):
        assert rows <= peak <= rows + block + 3  # 3 for Python's objects and the threads


class Tuned(pl.LightningModule):
    def __init__(self, folder, way, when):
        super().__init__()
        self.folder, self.way, self.when = folder, way, when
        self._at("__init__")

    def _at(self, hook):
        if hook == self.when and self.way == "from_pretrained":
            self.net = transformers.LlamaForCausalLM.from_pretrained(self.folder)
            self.mapping = self.net.lm_head.weight.detach()  # which keeps the file mapped
        elif hook == self.when:
            self.net = _build("llama", "meta")
            shardq8.load(self.folder, self)

    def configure_model(self):
        self._at("configure_model")

    def training_step(self, batch):
        self.first_weights = _weights(self.net)
        return self.net(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _private_pages_of(folder):
    """Counts, in kB, the pages of its mapped files that this process has made its own."""
    regions = re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text())
    mapped = [region for region in regions if str(folder) in region]
    assert mapped
    return sum(int(re.search(r"Anonymous:\s*(\d+)", region)[1]) for region in mapped)


def _under_the_trainer(folder):
    expected = _theirs("llama", folder).state_dict()
    for way, when, precision in [
        ("load", "__init__", "32-true"),
        ("load", "configure_model", "bf16-true"),
        ("from_pretrained", "__init__", "32-true"),
        ("from_pretrained", "configure_model", "32-true"),
    ]:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        strategy = shardq8.ShardQ8Strategy(stage=3)
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            max_steps=1,
            precision=precision,
            **quiet,
        )
        with _bytes_read() as sizes:
            trainer.fit(module := Tuned(folder, way, when), DataLoader(TOKENS))
        assert_identical({k: v.float() for k, v in module.first_weights.items()}, dict(expected))
        if way == "load":
            held = sum(param.to_local().numel() for param in module.parameters())
            assert sum(sizes) == 2 * held + _tables_of_contents(folder)
        else:
            assert _private_pages_of(folder) == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs /proc")
def test_a_lightning_module_never_holds_the_whole_model(run_ranks, folders):
    run_ranks(_under_the_trainer, 2, folders / "llama")


def _adapters_change_nothing_at_first(folder):
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    expected = _logits(_theirs("llama", folder))
    for order in ("load adapt shard", "adapt load shard", "adapt shard load", "adapt shard"):
        module = _build("llama", "meta")
        with _bytes_read() as sizes:
            for step in order.split():
                if step == "load":
                    shardq8.load(folder, module)
                elif step == "adapt":
                    module = peft.get_peft_model(module, copy.deepcopy(config))
                else:
                    model, _ = _sharded(module)
        weights = _weights(module)
        assert all(each.any() for name, each in weights.items() if "lora_A" in name)
        if "load" in order:
            assert sum(sizes) < 0.8 * sum(file.stat().st_size for file in folder.glob("*tensors"))
            torch.testing.assert_close(_logits(model), expected)
        else:
            with shardq8.gathered(module), module.disable_adapter():
                base = _logits(module)
            torch.testing.assert_close(_logits(model), base)
    dora = peft.get_peft_model(_build("llama", "meta"), peft.LoraConfig(use_dora=True))
    with pytest.raises(ValueError, match="adapter.*meta device.*shardq8.load on the base model"):
        _sharded(dora)
    module = _build("llama", "meta")
    with pytest.warns(UserWarning, match="no-op"):
        module.load_state_dict(_build("llama").state_dict())
    with pytest.raises(ValueError, match="was given values on the meta device"):
        _sharded(module)


def test_lora_starts_as_the_base_model_in_any_order(run_ranks, folders):
    run_ranks(_adapters_change_nothing_at_first, 2, folders / "llama")


def _from_a_url(url, folder, endpoint):
    with mock.patch.dict(os.environ, endpoint):
        s3.connect("rows")
        shardq8.load(url, module := _build("llama", "meta"))
        _sharded(module)
    assert_identical(_weights(module), dict(_theirs("llama", folder).state_dict()))


def test_at_a_url_the_ranks_fetch_each_weight_once(run_ranks, folders, s3_requests, s3_folder):
    s3.connect().put(str(folders / "llama"), s3_folder, recursive=True)
    endpoint = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    run_ranks(_from_a_url, 2, s3_folder, folders / "llama", endpoint)
    gets = [each for each in s3_requests if each.user == "rows" and each.method == "GET"]
    fetched = sum(each.size for each in gets if each.path.endswith(".safetensors"))
    weights = 2 * _build("llama", "meta").num_parameters()
    assert fetched == weights + 2 * _tables_of_contents(folders / "llama")


def _ranks_that_differ(folder, root):
    model, _ = _sharded(module := _build("llama"))
    before = _weights(module)
    for other, message in [
        (root / "nothing", "ranks 0 and 1 did not"),
        (folder / "cut", "truncated"),
    ]:
        with pytest.raises(shardq8.CheckpointError, match=message):
            shardq8.load(other if dist.get_rank() else root / "llama", model)
    assert_identical(_weights(module), before)
    unseen = mock.patch.object(Location, "kind", return_value=None)
    with unseen if dist.get_rank() else contextlib.nullcontext():
        shardq8.load(folder / "whole.pt", model)
    expected = torch.load(folder / "whole.pt")
    assert_identical(_weights(module), dict(expected))
    # As under DDP, rank 0's weights count, also where it alone has changed one.
    shardq8.load(folder / "whole.pt", module := _build("llama", "meta"))
    if dist.get_rank() == 0:
        nn.init.ones_(module.lm_head.weight)
    _sharded(module)
    assert_identical(_weights(module), {**expected, "lm_head.weight": torch.ones(67, 32)})


def test_ranks_that_see_other_files(run_ranks, folders, tmp_path):
    (tmp_path / "cut").write_bytes((folders / "gpt2/model.safetensors").read_bytes()[:-1])
    torch.save(_build("llama").state_dict(), tmp_path / "whole.pt")
    run_ranks(_ranks_that_differ, 2, tmp_path, folders)


def test_each_kind_of_path_gives_a_model_that_works_unsharded(folders, tmp_path):
    theirs = _theirs("llama", folders / "llama")
    weights = theirs.state_dict()
    for name in ("new", "old", "named"):
        (tmp_path / name).mkdir()
    torch.save(weights, tmp_path / "new/pytorch_model.bin")
    torch.save(weights, tmp_path / "old/pytorch_model.bin", _use_new_zipfile_serialization=False)
    save_file(
        {f"module._orig_mod.{k}": v for k, v in weights.items()}, tmp_path / "named/w.safetensors"
    )
    (tmp_path / "named/config.json").write_text('{"transformers_weights": "w.safetensors"}')
    index = folders / "llama/model.safetensors.index.json"
    for path in (index, *tmp_path.iterdir(), tmp_path / "old/pytorch_model.bin", weights):
        with torch.device("meta"):
            module = _build("llama", "meta")
            shardq8.load(path, torch.compile(module), weights_only="old" not in str(path))
        for each in (copy.deepcopy(module).double().float(), module):
            with torch.inference_mode():
                assert_identical(_logits(each), _logits(theirs))
        assert {type(param) for param in module.parameters()} == {nn.Parameter}
        _logits(module).sum().backward()


def test_a_head_that_the_file_unties_is_untied(folders, tmp_path):
    weights = load_file(folders / "t5/model.safetensors")
    save_file(weights | {"lm_head.weight": torch.randn(67, 32)}, tmp_path / "model.safetensors")
    shutil.copy(folders / "t5/config.json", tmp_path)
    with logged() as lines:
        shardq8.load(tmp_path, module := _build("t5", "meta"))
    assert "no longer tied" in lines[0]
    assert_identical(_logits(module), _logits(_theirs("t5", tmp_path)))
    with pytest.raises(shardq8.CheckpointError, match="differ, and the model ties them"):
        shardq8.load(tmp_path, _build("t5"))


def test_a_tie_that_accelerate_loses_is_restored(folders):
    with accelerate.init_empty_weights():
        module = transformers.GPT2LMHeadModel(_build("gpt2", "meta").config).eval()
    shardq8.load(folders / "gpt2", module)
    assert module.lm_head.weight is module.transformer.wte.weight
    assert_identical(_logits(module), _logits(_theirs("gpt2", folders / "gpt2")))


def test_the_folders_generation_config_survives_a_load_and_an_export(tmp_path):
    model = _build("llama")
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 9])
    model.save_pretrained(tmp_path / "in")
    shardq8.load(tmp_path / "in", module := _build("llama", "meta"))
    shardq8.save(tmp_path / "out", module, layout="safetensors")
    found = _theirs("llama", tmp_path / "out").generation_config
    assert (found.do_sample, found.temperature, found.eos_token_id) == (True, 0.6, [2, 9])


def test_to_empty_after_a_load_is_refused_and_drops_nothing(folders):
    shardq8.load(folders / "llama", module := _build("llama", "meta"))
    with pytest.raises(RuntimeError, match="would drop the weights"):
        module.to_empty(device="cpu")
    assert_identical(_logits(module), _logits(_theirs("llama", folders / "llama")))


def test_a_new_head_needs_strict_false(folders):
    with torch.device("meta"):
        module = transformers.LlamaForSequenceClassification(_build("llama", "meta").config)
    with pytest.raises(shardq8.CheckpointError, match="nothing for 'score.weight'.*strict=False"):
        shardq8.load(folders / "llama", module)
    assert all(each.is_meta for each in (*module.parameters(), *module.buffers()))
    with logged() as lines:
        shardq8.load(folders / "llama", module, strict=False)
    assert "nothing for 'score.weight'" in lines[0]
    assert module.score.weight.std().item() == pytest.approx(0.02, rel=0.4)
    assert_identical(
        module.model.state_dict(), _theirs("llama", folders / "llama").model.state_dict()
    )


def _edit_index(folder, name):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["lm_head.weight"] = name
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _edit_head(folder, change):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    weights = load_file(file := folder / index["weight_map"]["lm_head.weight"])
    save_file(weights | {"lm_head.weight": change(weights["lm_head.weight"]).clone()}, file)


def _as_damaged_torch_file(folder):
    torch.save(_build("llama").state_dict(), file := folder / "pytorch_model.bin")
    (folder / "model.safetensors.index.json").unlink()
    content = bytearray(file.read_bytes())
    content[content.index(bytes(torch.load(file)["lm_head.weight"].numpy()[5].data))] ^= 1
    file.write_bytes(content)


def _last(folder):
    return max(folder.glob("model-*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: _last(folder).unlink(), "safetensors: it is missing"),
        (lambda folder: os.truncate(_last(folder), _last(folder).stat().st_size - 2), "truncated"),
        (lambda folder: os.truncate(_last(folder), 30), "table of contents is truncated"),
        (lambda folder: _last(folder).write_text("version https://git-lfs"), "git lfs pull"),
        (lambda folder: _edit_index(folder, "../model.safetensors"), "no file inside its folder"),
        (lambda folder: _edit_head(folder, lambda head: head[1:]), "size mismatch for lm_head"),
        (lambda folder: _edit_head(folder, lambda head: head.to(torch.float8_e4m3fn)), "quantized"),
        (_as_damaged_torch_file, "checksum"),
    ],
)
def test_a_bad_folder_is_refused_and_changes_nothing(damage, message, folders, tmp_path):
    damage(shutil.copytree(folders / "llama", tmp_path / "bad"))
    real, blank = _build("llama"), _build("llama", "meta")
    before = copy.deepcopy(real.state_dict())
    for module in (real, blank):
        with pytest.raises(shardq8.CheckpointError, match=message):
            shardq8.load(tmp_path / "bad", module)
    assert_identical(real.state_dict(), before)
    assert all(param.is_meta for param in blank.parameters())


def test_other_mistakes_are_named(folders, tmp_path):
    module = _build("llama")
    with pytest.raises(shardq8.CheckpointError, match="only weights. Leave the optimizer out"):
        shardq8.load(folders / "llama", module, torch.optim.AdamW(module.parameters()))
    with pytest.raises(shardq8.CheckpointError, match="do not fit this LlamaForCausalLM"):
        shardq8.load(folders / "t5", module, strict=False)
    save_file(nn.Linear(4, 4).state_dict(), path := tmp_path / "a.safetensors")
    shardq8.load(path, scripted := torch.jit.script(nn.Linear(4, 4)))
    assert_identical(
        dict(scripted.state_dict()), {k: load_file(path)[k] for k in ("weight", "bias")}
    )
    shardq8.load(path, late := nn.Linear(4, 4, device="meta"))
    path.write_bytes(path.read_bytes() + b"more")
    with pytest.raises(shardq8.CheckpointError, match="overwritten before all of it had been read"):
        late(torch.ones(4))


def test_the_benchmark_runs(run_ranks, tmp_path):
    figures = run_ranks(benchmark._compare, 2, tmp_path, 0.1, 1)[0]
    assert {name for *_, name in figures} == {*benchmark.LOADS, *benchmark.EXPORTS}
