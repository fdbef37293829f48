"""A load of pretrained weights that fails names a way out, and changes nothing."""

import copy
import json
import os
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardq8
from tests.checkpoint.pretrained.common import (
    build,
    from_pretrained,
    logits_of,
)
from tests.models import assert_identical


def _edit_index(folder, name):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["lm_head.weight"] = name
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _edit_head(folder, change):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    weights = load_file(file := folder / index["weight_map"]["lm_head.weight"])
    save_file(weights | {"lm_head.weight": change(weights["lm_head.weight"]).clone()}, file)


def _as_damaged_torch_file(folder):
    torch.save(build("llama").state_dict(), file := folder / "pytorch_model.bin")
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
    real, blank = build("llama"), build("llama", "meta")
    before = copy.deepcopy(real.state_dict())
    for module in (real, blank):
        with pytest.raises(shardq8.CheckpointError, match=message):
            shardq8.load(tmp_path / "bad", module)
    assert_identical(real.state_dict(), before)
    assert all(param.is_meta for param in blank.parameters())


def test_other_mistakes_are_named(folders, tmp_path):
    module = build("llama")
    with pytest.raises(shardq8.CheckpointError, match="only weights. Leave the optimizer out"):
        shardq8.load(folders / "llama", module, torch.optim.AdamW(module.parameters()))
    with pytest.raises(shardq8.CheckpointError, match="do not fit this LlamaForCausalLM"):
        shardq8.load(folders / "t5", module, strict=False)
    save_file(nn.Linear(4, 4).state_dict(), path := tmp_path / "a.safetensors")
    shardq8.load(path, late := nn.Linear(4, 4, device="meta"))
    path.write_bytes(path.read_bytes() + b"more")
    with pytest.raises(shardq8.CheckpointError, match="overwritten before all of it had been read"):
        late(torch.ones(4))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_loads(tmp_path):
    save_file(nn.Linear(4, 4).state_dict(), path := tmp_path / "a.safetensors")
    shardq8.load(path, scripted := torch.jit.script(nn.Linear(4, 4)))
    assert_identical(
        dict(scripted.state_dict()), {k: load_file(path)[k] for k in ("weight", "bias")}
    )


def test_to_empty_after_a_load_is_refused_and_drops_nothing(folders):
    shardq8.load(folders / "llama", module := build("llama", "meta"))
    with pytest.raises(RuntimeError, match="would drop the weights"):
        module.to_empty(device="cpu")
    assert_identical(logits_of(module), logits_of(from_pretrained("llama", folders / "llama")))


@pytest.mark.parametrize("strict", [True, False])
def test_another_shape_is_refused_with_a_way_out_that_works(folders, strict):
    with pytest.raises(shardq8.CheckpointError, match="size mismatch.*then replace or resize"):
        shardq8.load(folders / "llama", build("llama", "meta", vocab_size=70), strict=strict)
    shardq8.load(folders / "llama", module := build("llama", "meta"), strict=strict)
    module.resize_token_embeddings(70, mean_resizing=False)
    expected = logits_of(from_pretrained("llama", folders / "llama"))
    torch.testing.assert_close(logits_of(module)[..., :67], expected)


@pytest.mark.parametrize("strict", [True, False])
def test_strict_false_is_not_suggested_where_no_weight_fits(strict):
    with pytest.raises(shardq8.CheckpointError, match=r"that they belong to\.$"):
        shardq8.load({"other": torch.ones(2)}, nn.Linear(2, 2), strict=strict)


@pytest.mark.parametrize("is_launched", [False, True])
@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B", "gpt2"])
def test_a_name_on_the_hub_is_told_to_be_downloaded(name, is_launched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if is_launched:  # as in a LightningModule's `__init__`, before the ranks are connected
        for variable, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
            monkeypatch.setenv(variable, value)
    with pytest.raises(FileNotFoundError, match=re.escape(f"snapshot_download({name!r})")):
        shardq8.load(name, nn.Linear(2, 2))


@pytest.mark.parametrize("path", ["runs/last.ckpt", "./gpt2", "a/b/c"])
def test_a_path_that_cannot_be_on_the_hub_is_only_not_found(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="not found") as raised:
        shardq8.load(path, nn.Linear(2, 2))
    assert "Hub" not in str(raised.value)


def test_an_adapters_folder_is_sent_to_peft_which_loads_it(folders, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(from_pretrained("llama", folders / "llama"), config)
    tuned.save_pretrained(tmp_path)
    shardq8.load(folders / "llama", module := build("llama", "meta"))
    with pytest.raises(
        shardq8.CheckpointError, match="an adapter, which PeftModel.from_pretrained"
    ):
        shardq8.load(tmp_path, module)
    assert_identical(logits_of(peft.PeftModel.from_pretrained(module, tmp_path)), logits_of(tuned))
