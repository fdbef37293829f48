"""What we export is what transformers and PEFT would save, and `from_pretrained` reads it."""

import copy
import json
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardq8
from tests.checkpoint.test_safetensors import export, exported
from tests.integrations.transformers import common as hf
from tests.integrations.transformers.exports import (
    MODELS,
    TOKENS,
    build,
    content,
    on_rank_0,
    sharded,
    states_during,
)
from tests.models import assert_identical
from tests.optim.placement.common import logged


def _saves_as_transformers_does(root, names):
    for name in names:
        plain, theirs, ours = build(name), root / f"{name}-theirs", root / name
        on_rank_0(plain.save_pretrained, theirs)
        for stage in (2, 3):
            wrapper = nn.ModuleDict({"net": (net := build(name))})
            model, _ = sharded(wrapper, stage)
            export(ours / str(stage), model)
            assert_identical(content(ours / str(stage)), content(theirs))
        net.save_pretrained(ours / "method", is_main_process=dist.get_rank() == 0)
        assert_identical(content(ours / "method"), content(theirs))
        net.save_pretrained(ours / "several", max_shard_size="3KB")
        assert len(os.listdir(ours / "several")) > 6
        assert_identical(exported(ours / "several"), exported(theirs))
        loaded = type(plain).from_pretrained(ours / "several")
        assert loaded(TOKENS, labels=TOKENS).logits.equal(plain(TOKENS, labels=TOKENS).logits)
        assert loaded.generation_config.max_new_tokens == 5


def test_the_files_are_those_of_save_pretrained(tmp_path):
    hf.run(_saves_as_transformers_does, 3, tmp_path, list(MODELS))
    assert any(".experts.2.w1" in name for name in exported(tmp_path / "MixtralForCausalLM/3"))
    assert "lm_head.weight" not in exported(tmp_path / "GPT2LMHeadModel/3")


def _with_adapters(kind):
    import peft

    model, lora = build(), {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    if kind == "prompt":
        return peft.get_peft_model(
            model, peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=3)
        )
    if kind == "added":
        model.add_adapter(peft.LoraConfig(**lora))
        return model
    model = peft.get_peft_model(model, peft.LoraConfig(**lora, modules_to_save=["lm_head"]))
    model.add_adapter("second", peft.LoraConfig(**lora))
    return model


def _saves_as_peft_does(root, kinds):
    for kind in kinds:
        theirs, ours = root / kind / "theirs", root / kind / "ours"
        for folder in (theirs, ours) if dist.get_rank() == 0 else ():
            folder.mkdir(parents=True)
            (folder / "README.md").write_text("---\nlicense: mit\n---\nMy own words.\n")
        on_rank_0(_with_adapters(kind).save_pretrained, theirs)
        model, _ = sharded(net := _with_adapters(kind))
        net.save_pretrained(ours)
        assert_identical(content(ours), content(theirs))
        assert "My own words." in (ours / "README.md").read_text()
        export(root / kind / "saved", model)
        weights = (
            load_file(each / "adapter_model.safetensors") for each in (root / kind).iterdir()
        )
        assert_identical(next(weights), next(weights))
        assert_identical(next(weights), load_file(theirs / "adapter_model.safetensors"))


def test_an_adapter_is_saved_as_peft_saves_it(tmp_path):
    hf.run(_saves_as_peft_does, 2, tmp_path, ["lora", "prompt", "added"])


def _on_gpus(root):
    _saves_as_transformers_does(root, ["MixtralForCausalLM"])
    _saves_as_peft_does(root, ["lora"])


@pytest.mark.nccl
def test_both_are_saved_from_gpus(tmp_path):
    hf.run(_on_gpus, 2, tmp_path, transport="nccl")


def _other_calls(root):
    plain, is_first = build(), dist.get_rank() == 0
    on_rank_0(plain.save_pretrained, root / "theirs")
    expected = content(root / "theirs")
    net = build()
    net.model.layers[0] = torch.compile(net.model.layers[0], backend="eager")
    model, optimizer = sharded(net)
    if is_first:
        with pytest.raises(shardq8.LoneCallError, match="save_pretrained must be called on every"):
            net.save_pretrained(root / "alone")
    dist.barrier()
    net.save_pretrained(root / "nobody", False)
    assert os.listdir(root) == ["theirs"]
    net.save_pretrained(root / "compiled")
    assert_identical(content(root / "compiled"), expected)

    model, optimizer = sharded(net := build())
    average = copy.deepcopy(net)
    tokens = TOKENS + dist.get_rank()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    average.save_pretrained(root / "copy")
    assert_identical(content(root / "copy"), expected)
    head = {"lm_head.weight": average.state_dict()["lm_head.weight"]}
    net.save_pretrained(root / "head", state_dict=head)
    assert_identical(exported(root / "head"), {"lm_head.weight": plain.lm_head.weight.detach()})
    on_rank_0(lambda: net.save_pretrained(root / "whole", state_dict=plain.state_dict()))
    assert_identical(content(root / "whole"), expected)
    with logged() as lines:
        average.save_pretrained(root / "variant", variant="fp32")
    assert len(lines) == is_first
    assert_identical(load_file(root / "variant/model.fp32.safetensors"), exported(root / "theirs"))
    with shardq8.gathered(net):
        unpickled = pickle.loads(pickle.dumps(net))
    assert unpickled.save_pretrained.__func__ is type(net).save_pretrained

    outer = nn.ModuleDict({"net": build(), "head": nn.Linear(2, 2)})
    model, _ = sharded(outer)
    with logged() as lines:
        export(root / "outer", model)
    assert len(lines) == is_first
    assert {"net.lm_head.weight", "head.bias"} < exported(root / "outer").keys()
    export(root / "inner", outer.net)
    assert_identical(content(root / "inner"), expected)


def test_save_pretrained_follows_copies_and_options(tmp_path):
    hf.run(_other_calls, 2, tmp_path)


def _killed_anywhere(root, old_size, new_size, changes):
    old, new, folder = build(num_hidden_layers=1), build(seed=1, **changes), root / "model"
    old.save_pretrained(folder, max_shard_size=old_size)
    (folder / "tokenizer.json").write_text("mine")

    def version_in(state):
        loaded = type(old).from_pretrained(state)
        model = new if loaded.lm_head.weight.equal(new.lm_head.weight) else old
        assert loaded.config.rms_norm_eps == model.config.rms_norm_eps
        assert_identical(dict(loaded.state_dict()), dict(model.state_dict()))
        return "new" if model is new else "old"

    versions = []
    for state in states_during(folder, lambda: export(folder, new, new_size), root / "states"):
        versions.append(version_in(state))
        with (
            mock.patch("os.fsync", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            export(state, old)  # this one has cleared up, and is killed too
        assert version_in(state) == versions[-1]
        export(state, old)
        assert version_in(state) == "old"
        assert sorted(os.listdir(state)) == [
            *("config.json", "generation_config.json", "model.safetensors", "tokenizer.json")
        ]
    assert versions == sorted(versions, reverse=True)
    assert set(versions) == {"old", "new"}


@pytest.mark.parametrize(
    ("old", "new", "eps"),
    [("9KB", "9KB", 1e-6), ("9KB", "9KB", 0.1), ("1GB", "9KB", 1e-6), ("9KB", "1GB", 0.1)],
)
def test_from_pretrained_finds_one_whole_model_wherever_a_kill_lands(old, new, eps, tmp_path):
    changes = {"num_hidden_layers": 1, "rms_norm_eps": eps}
    hf.call(_killed_anywhere, tmp_path, old, new, changes)


def _keeps_what_is_not_the_models(root):
    (root / "config.json").write_text('{"learning_rate": 0.1}')
    with logged() as lines:
        export(root, build())
    (kept,) = root.glob("config.json.previous-*")
    assert (kept.read_text(), kept.name in lines[0]) == ('{"learning_rate": 0.1}', True)

    export(folder := root / "adapter", model := _with_adapters("added"))
    before = content(folder)
    model.peft_config["default"].lora_alpha = 64
    nn.init.ones_(model.model.layers[0].self_attn.q_proj.lora_A["default"].weight)
    states = states_during(folder, lambda: export(folder, model), root / "states")
    for state in filter(lambda each: (each / "adapter_config.json").exists(), states):
        is_new = json.loads((state / "adapter_config.json").read_text())["lora_alpha"] == 64
        name = "adapter_model.safetensors"
        assert_identical(load_file(state / name), (content(folder) if is_new else before)[name])


def test_a_users_config_is_kept_and_an_adapter_never_gets_anothers_scale(tmp_path):
    hf.call(_keeps_what_is_not_the_models, tmp_path)
