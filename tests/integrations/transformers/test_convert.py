"""`shardq8 convert` writes from a checkpoint what `save_pretrained` writes from the model."""

import functools
import json
import os
from unittest import mock

import pytest
import torch
from torch import nn

import shardq8
from shardq8 import _on_disk
from tests.integrations.transformers import common as hf
from tests.integrations.transformers.exports import (
    TOKENS,
    build,
    content,
    error_of_convert,
    on_rank_0,
    sharded,
)
from tests.models import assert_identical


def _checkpoints(root):
    for name in ("GPT2LMHeadModel", "MixtralForCausalLM"):
        on_rank_0(build(name).save_pretrained, root / name)
        model, optimizer = sharded(nn.ModuleDict({"net": build(name)}))
        for layout in ("single", "sharded"):
            shardq8.save(root / f"{name}.{layout}", model, optimizer, layout)
    shardq8.save(root / "two", nn.ModuleDict({"net": build(), "reference": build(seed=1)}))


def _converts(root):
    convert = functools.partial(error_of_convert, root)
    for name in ("GPT2LMHeadModel", "MixtralForCausalLM"):
        for layout in ("single", "sharded"):
            out = root / f"out-{name}-{layout}"
            assert convert(f"{name}.{layout}", out, "--config", str(root / name)) is None
            assert_identical(content(out), content(root / name))

    build().config.save_pretrained(out := root / "beside")  # it names no class
    config = (out / "config.json").read_text()
    assert "--submodule takes 'net', 'reference'" in convert("two", out)
    assert "do not fit" in convert("GPT2LMHeadModel.single", out)
    assert os.listdir(out) == ["config.json"]
    assert convert("two", out / "model.safetensors", "--submodule", "reference") is None
    loaded, expected = (type(m := build(seed=1)).from_pretrained(out), m)
    assert_identical(dict(loaded.state_dict()), dict(expected.state_dict()))
    assert (out / "config.json").read_text() == config
    build(vocab_size=70).config.save_pretrained(root / "wider")
    options = "--submodule=net", f"--config={root / 'wider/config.json'}"
    assert "in shape [67, 16], and not [70, 16]" in convert("two", root / "unused", *options)


def test_convert_writes_what_save_pretrained_would_or_refuses(tmp_path):
    hf.run(_checkpoints, 2, tmp_path)
    hf.call(_converts, tmp_path)


ADAPTERS = (
    "lora",
    "dora",
    "embedding",
    "experts",
    "classifier",
    "pissa",
    "prompt",
    "prefix",
    "ia3",
    "added",
)


def _adapted(kind):
    """Returns the base model, and a copy with an adapter that is no longer as it started."""
    import peft

    lora = functools.partial(peft.LoraConfig, r=2, lora_alpha=6, task_type="CAUSAL_LM")
    prompt = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    config = {
        "lora": lora(modules_to_save=["lm_head"], target_modules=["q_proj"]),
        "dora": lora(use_dora=True, target_modules=["o_proj"]),
        "embedding": lora(target_modules=["embed_tokens"]),
        "experts": lora(target_modules=[], target_parameters=["mlp.experts.down_proj"]),
        "classifier": lora(task_type="SEQ_CLS", target_modules=["v_proj"]),
        "pissa": lora(init_lora_weights="pissa", target_modules=["q_proj"]),
        "prompt": peft.PromptEncoderConfig(**prompt, encoder_hidden_size=4),
        "prefix": peft.PrefixTuningConfig(**prompt),
        "ia3": peft.IA3Config(target_modules=["up_proj"], feedforward_modules=["up_proj"]),
        "added": lora(target_modules=["k_proj"]),
    }[kind]
    names = {"experts": "MixtralForCausalLM", "classifier": "LlamaForSequenceClassification"}
    base, model = (build(names.get(kind, "LlamaForCausalLM")) for _ in range(2))
    if kind == "added":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    for param in model.parameters():
        if param.requires_grad:
            nn.init.normal_(param, std=0.1)
    return base, model.eval()


def _checkpoints_with_adapters(root):
    for kind in ADAPTERS:
        base, net = _adapted(kind)
        on_rank_0(base.config.save_pretrained, root / kind / "base")
        on_rank_0(net.peft_config["default"].save_pretrained, root / kind / "config")
        model, optimizer = sharded(nn.ModuleDict({"net": net}))
        for layout in ("single", "sharded"):
            shardq8.save(root / kind / layout, model, optimizer, layout)


def _converts_adapters(root):
    import peft

    for kind in ADAPTERS:
        (base, net), its = _adapted(kind), root / kind
        net.save_pretrained(its / "theirs")
        trained = {f"net.{name}": p for name, p in net.named_parameters() if p.requires_grad}
        torch.save({"state_dict": trained}, its / "trained")  # as many modules cut their saves
        theirs, options = content(its / "theirs"), _options(its)
        for source in ("single", "sharded", "trained"):
            error = error_of_convert(its, source, out := its / f"of {source}", *options)
            if (kind, source) == ("added", "trained"):
                assert "the checkpoint has no" in error
                continue
            assert error is None
            ours = content(out)
            assert_identical(*(json.loads(each["adapter_config.json"]) for each in (ours, theirs)))
            if (kind, source) != ("embedding", "trained"):  # PEFT adds the frozen embedding
                assert_identical(*(each["adapter_model.safetensors"] for each in (ours, theirs)))
        loaded = peft.PeftModel.from_pretrained(base, its / "of sharded")
        assert loaded(TOKENS[:1]).logits.equal(net(TOKENS[:1]).logits), kind


def _options(folder, **others):
    paths = {"config": folder / "base", "adapter": folder / "config"} | others
    return [f"--{name}={path}" for name, path in paths.items() if path]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    hf.run(_checkpoints_with_adapters, 2, root := tmp_path_factory.mktemp("adapters"))
    return root


def test_an_adapter_is_written_as_peft_writes_it(adapters):
    hf.call(_converts_adapters, adapters)


def _reads_no_base_weight(its, out):
    with mock.patch("shardq8.parallel.unread.copy_all", side_effect=_on_disk.copy_all) as reads:
        assert error_of_convert(its, "sharded", out, *_options(its)) is None
    written = content(out)["adapter_model.safetensors"].values()
    read = [copy.target for call in reads.call_args_list for copy in call.args[0]]
    assert sum(map(torch.numel, read)) == sum(map(torch.numel, written))


def test_the_base_model_stays_on_disk(adapters, tmp_path):
    hf.call(_reads_no_base_weight, adapters / "dora", tmp_path)


def _refuses(root, scratch):
    import peft

    its, out = root / "lora", scratch / "out"

    def error(*more, to=out, **options):
        return error_of_convert(its, "sharded", to, *_options(its, **options), *more)

    for kind in ADAPTERS:
        assert "Pass --adapter" in error_of_convert(root / kind, "single", out, "--submodule=net")
    assert "Pass --adapter" in error(adapter=None)
    assert "needs the --config" in error(config=None)
    assert "save_pretrained(FOLDER)" in error(adapter=scratch)
    assert "no adapter's config" in error(adapter=its / "base/config.json")
    assert "a folder as the output" in error(to=scratch / "adapter_model.safetensors")
    for cause, settings in {
        "in shape [2, 16], and not [3, 16]": {"r": 3},
        "has no 'base_model.model.model.layers.0.self_attn.k_proj.lora_A": {
            "target_modules": ["q_proj", "k_proj"]
        },
        "also has 'base_model.model.lm_head.": {"modules_to_save": None},
        "cannot add the adapter": {"target_modules": ["nowhere"]},
    }.items():
        peft.LoraConfig.from_pretrained(its / "config").save_pretrained(scratch / "other")
        file = scratch / "other/adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))
        assert cause in error(adapter=file)
    assert not out.exists()
    assert "--force" in error(to=scratch / "other")
    peft.LoraConfig.from_pretrained(its / "config").save_pretrained(out)
    assert error(adapter=out) is None
    assert "--force" in error(adapter=out)
    assert error("--force", adapter=out) is None
    assert error("--submodule=.", to=scratch / "all", adapter=None, config=None) is None


def test_an_adapter_needs_the_configs_that_it_was_trained_with(adapters, tmp_path):
    hf.call(_refuses, adapters, tmp_path)
