"""Fine-tunes the real distilgpt2."""

import gc
import shutil
import zlib

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardq8
from tests import ranks
from tests.integrations.lightning.common import trainer as lightning_trainer
from tests.integrations.transformers import common as hf

MODEL = "distilbert/distilgpt2"
PARAMETERS = 81_912_576
LR = 5e-5
SENTENCES = ["The state of the optimizer is kept in eight bits", "Each rank holds one part of it"]


def _rows(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [torch.tensor(tokenizer(text).input_ids[:7]) for text in SENTENCES]


def _model(folder):
    from transformers import AutoModelForCausalLM

    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return AutoModelForCausalLM.from_pretrained(folder, **dropouts).train()


def _outcome(model, rows, optimizer=None):
    with torch.no_grad():
        loss = model(torch.stack(rows), labels=torch.stack(rows)).loss.item()
    return {
        "loss": loss,
        "checksums": [zlib.crc32(param.detach().numpy()) for param in model.parameters()],
        "sample": model.transformer.h[2].mlp.c_fc.weight.detach().clone(),
        "state": optimizer and shardq8.state_size(optimizer).bytes / PARAMETERS,
    }


def _arguments(folder):
    return {
        "output_dir": str(folder),
        "max_steps": 2,
        "save_strategy": "no",
        "per_device_train_batch_size": 1,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "use_cpu": True,
        "disable_tqdm": True,
    }


def _with_trainer(source, rows, folder):
    from transformers import Trainer, TrainingArguments

    samples = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(
        _model(source), TrainingArguments(**_arguments(folder)), train_dataset=samples
    )
    hf.shard(trainer, stage=2).train()
    return _outcome(trainer.model, rows, trainer.optimizer)


def _lora_with_trl(source, rows, folder):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    def trainer():
        torch.manual_seed(0)
        return SFTTrainer(
            _model(source),
            SFTConfig(
                **_arguments(folder) | {"learning_rate": 2e-3, "max_steps": 3, "bf16": False}
            ),
            train_dataset=Dataset.from_dict({"input_ids": [row.tolist() for row in rows]}),
            processing_class=AutoTokenizer.from_pretrained(source),
            peft_config=LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM"),
        )

    expected, ours = hf.trained(trainer()), hf.shard(trainer(), stage=2)
    start, weights = hf.weights_of(ours.model), hf.trained(ours)
    ranks.assert_same_on_all_ranks(weights.values())
    count = sum(each.numel() for each in weights.values())
    return hf.distance(weights, expected, start), shardq8.state_size(ours.optimizer).bytes / count


class _Module(pl.LightningModule):
    def __init__(self, source):
        super().__init__()
        self.model = _model(source)

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=LR, weight_decay=0.0)


def _with_strategy(source, rows, folder):
    module, trainer = _Module(source), lightning_trainer(shardq8.ShardQ8Strategy(stage=2))
    trainer.fit(module, DataLoader([rows[dist.get_rank()]]))
    if trainer.is_global_zero:
        module.model.save_pretrained(folder)
    return _outcome(module.model, rows, trainer.optimizers[0])


def _on_two_ranks(source, folder):
    rows, found = _rows(source), {}
    runs = {
        "trainer": lambda: _with_trainer(source, rows, folder / "trainer"),
        "lora": lambda: _lora_with_trl(source, rows, folder / "lora"),
        "strategy": lambda: _with_strategy(source, rows, folder / "pretrained"),
    }
    for name, run in runs.items():
        found[name] = run()
        gc.collect()
    if dist.get_rank() == 0:
        found["reloaded"] = _outcome(_model(folder / "pretrained"), rows)
        return found
    model, batch = _model(source), torch.stack(rows)
    found["start"] = _outcome(model, rows)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.0, fused=True)
    for _ in range(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return found | {"torch": _outcome(model, rows)}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    source = snapshot_download(MODEL, allow_patterns=files)
    folder = tmp_path_factory.mktemp("transformers")
    yield hf.run(_on_two_ranks, 2, source, folder, timeout=400)
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["trainer", "strategy"])
def test_fine_tuning_follows_torch_in_one_process(found, name):
    ours, start, expected = found[0][name], found[1]["start"], found[1]["torch"]
    assert ours["checksums"] == found[1][name]["checksums"]
    assert abs(ours["loss"] - expected["loss"]) < 0.01 * (start["loss"] - expected["loss"])
    moved = (expected["sample"] - start["sample"]).norm()
    assert (ours["sample"] - expected["sample"]).norm() < 0.02 * moved
    assert ours["state"] == pytest.approx(1, rel=0.03)


def test_lora_under_trl_follows_the_plain_trainer(found):
    for distance, state in (rank["lora"] for rank in found):
        assert distance < 0.02
        assert state == pytest.approx(1, rel=0.03)


def test_save_pretrained_works_under_the_strategy(found):
    assert found[0]["reloaded"]["checksums"] == found[0]["strategy"]["checksums"]
