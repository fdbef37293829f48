"""Pretrained weights reach a model through load hooks, a LightningModule and PEFT."""

import copy
import os
import re
from pathlib import Path

import lightning.pytorch as pl
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

import shardq8
from tests.checkpoint.pretrained.common import (
    TOKENS,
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


def _hooks_run(folder):
    torch.manual_seed(0)
    saved = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    weights = saved.state_dict()
    on_rank_zero(save_file, weights, folder / "a.safetensors")
    on_rank_zero(torch.save, weights, folder / "b.pt")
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
                    sharded(module)
                module.load_state_dict(weights) if path is None else shardq8.load(path, module)
                if not is_sharded_first:
                    sharded(module)
            assert_identical(whole_weights(renaming), dict(expected.state_dict()))
            found = whole_weights(swapping)
            assert_identical(
                [found["0.weight"], found["1.weight"]], [weights["1.weight"], weights["0.weight"]]
            )


def test_hooks_that_rename_keys_run(run_ranks, tmp_path):
    run_ranks(_hooks_run, 2, tmp_path)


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
            self.net = build("llama", "meta")
            shardq8.load(self.folder, self)

    def configure_model(self):
        self._at("configure_model")

    def training_step(self, batch):
        self.first_weights = whole_weights(self.net)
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
    expected = from_pretrained("llama", folder).state_dict()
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
        with bytes_read() as sizes:
            trainer.fit(module := Tuned(folder, way, when), DataLoader(TOKENS))
        assert_identical({k: v.float() for k, v in module.first_weights.items()}, dict(expected))
        if way == "load":
            held = sum(param.to_local().numel() for param in module.parameters())
            assert sum(sizes) == 2 * held + tables_of_contents(folder)
        else:
            assert _private_pages_of(folder) == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs /proc")
def test_a_lightning_module_never_holds_the_whole_model(run_ranks, folders):
    run_ranks(_under_the_trainer, 2, folders / "llama")


def _adapters_change_nothing_at_first(folder):
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    expected = logits_of(from_pretrained("llama", folder))
    for order in ("load adapt shard", "adapt load shard", "adapt shard load", "adapt shard"):
        module = build("llama", "meta")
        with bytes_read() as sizes:
            for step in order.split():
                if step == "load":
                    shardq8.load(folder, module)
                elif step == "adapt":
                    module = peft.get_peft_model(module, copy.deepcopy(config))
                else:
                    model, _ = sharded(module)
        weights = whole_weights(module)
        assert all(each.any() for name, each in weights.items() if "lora_A" in name)
        if "load" in order:
            assert sum(sizes) < 0.8 * sum(file.stat().st_size for file in folder.glob("*tensors"))
            torch.testing.assert_close(logits_of(model), expected)
        else:
            with shardq8.gathered(module), module.disable_adapter():
                base = logits_of(module)
            torch.testing.assert_close(logits_of(model), base)
    dora = peft.get_peft_model(build("llama", "meta"), peft.LoraConfig(use_dora=True))
    with pytest.raises(ValueError, match="adapter.*meta device.*shardq8.load on the base model"):
        sharded(dora)
    module = build("llama", "meta")
    with pytest.warns(UserWarning, match="no-op"):
        module.load_state_dict(build("llama").state_dict())
    with pytest.raises(ValueError, match="was given values on the meta device"):
        sharded(module)


def test_lora_starts_as_the_base_model_in_any_order(run_ranks, folders):
    run_ranks(_adapters_change_nothing_at_first, 2, folders / "llama")
