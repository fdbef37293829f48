"""In one process, a loaded model is the one that `from_pretrained` would give."""

import copy
import shutil

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import shardq8
from tests.checkpoint.pretrained.common import build, from_pretrained, logits_of
from tests.models import assert_identical
from tests.optim.placement.common import logged


def test_each_kind_of_path_gives_a_model_that_works_unsharded(folders, tmp_path):
    theirs = from_pretrained("llama", folders / "llama")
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
            module = build("llama", "meta")
            shardq8.load(path, torch.compile(module), weights_only="old" not in str(path))
        for each in (copy.deepcopy(module).double().float(), module):
            with torch.inference_mode():
                assert_identical(logits_of(each), logits_of(theirs))
        assert {type(param) for param in module.parameters()} == {nn.Parameter}
        logits_of(module).sum().backward()


def test_a_head_that_the_file_unties_is_untied(folders, tmp_path):
    weights = load_file(folders / "t5/model.safetensors")
    save_file(weights | {"lm_head.weight": torch.randn(67, 32)}, tmp_path / "model.safetensors")
    shutil.copy(folders / "t5/config.json", tmp_path)
    with logged() as lines:
        shardq8.load(tmp_path, module := build("t5", "meta"))
    assert "no longer tied" in lines[0]
    assert_identical(logits_of(module), logits_of(from_pretrained("t5", tmp_path)))
    with pytest.raises(shardq8.CheckpointError, match="differ, and the model ties them"):
        shardq8.load(tmp_path, build("t5"))


def test_a_tie_that_accelerate_loses_is_restored(folders):
    with accelerate.init_empty_weights():
        module = transformers.GPT2LMHeadModel(build("gpt2", "meta").config).eval()
    shardq8.load(folders / "gpt2", module)
    assert module.lm_head.weight is module.transformer.wte.weight
    assert_identical(logits_of(module), logits_of(from_pretrained("gpt2", folders / "gpt2")))


def test_the_folders_generation_config_survives_a_load_and_an_export(tmp_path):
    model = build("llama")
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 9])
    model.save_pretrained(tmp_path / "in")
    shardq8.load(tmp_path / "in", module := build("llama", "meta"))
    shardq8.save(tmp_path / "out", module, layout="safetensors")
    found = from_pretrained("llama", tmp_path / "out").generation_config
    assert (found.do_sample, found.temperature, found.eos_token_id) == (True, 0.6, [2, 9])


def test_a_new_head_needs_strict_false(folders):
    with torch.device("meta"):
        module = transformers.LlamaForSequenceClassification(build("llama", "meta").config)
    with pytest.raises(shardq8.CheckpointError, match="nothing for 'score.weight'.*strict=False"):
        shardq8.load(folders / "llama", module)
    assert all(each.is_meta for each in (*module.parameters(), *module.buffers()))
    with logged() as lines:
        shardq8.load(folders / "llama", module, strict=False)
    assert "nothing for 'score.weight'" in lines[0]
    assert module.score.weight.std().item() == pytest.approx(0.02, rel=0.4)
    assert_identical(
        module.model.state_dict(), from_pretrained("llama", folders / "llama").model.state_dict()
    )
