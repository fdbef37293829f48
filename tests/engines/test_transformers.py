"""Fine-tunes the real distilgpt2. transformers is slow to import, so the ranks start only once."""

import gc
import os
import shutil
import zlib

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardq8
from tests import ranks
from tests.engines import deepspeed_on_cpu
from tests.lightning.common import trainer as lightning_trainer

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


def _with_trainer(source, rows, folder, resume=None, **settings):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        output_dir=str(folder),
        max_steps=2,
        save_strategy="no",
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        max_grad_norm=0.0,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    trainer = Trainer(
        _model(source),
        settings,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=(shardq8.AdamW8bit, {"lr": LR}),
        callbacks=[] if resume else [_save_after_one_step()],
    )
    trainer.train(resume_from_checkpoint=resume)
    return _outcome(trainer.model, rows, trainer.optimizer)


def _save_after_one_step():
    from transformers import TrainerCallback

    class Callback(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 1

    return Callback()


def _with_accelerate(source, rows, folder, resume):
    from accelerate import Accelerator

    accelerator, module = Accelerator(cpu=True), _model(source)
    optimizer = shardq8.AdamW8bit(module.parameters(), lr=LR, weight_decay=0.0)
    model, optimizer = accelerator.prepare(module, optimizer)
    row = rows[accelerator.process_index][None]
    if resume:
        accelerator.load_state(folder, strict=False)  # its file holds a tied weight only once
    for step in range(resume, 2):
        accelerator.backward(model(row, labels=row).loss)
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return _outcome(module, rows, optimizer)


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
    os.environ.update(LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    deepspeed_on_cpu.imported()  # Accelerate imports it wherever it is installed
    rows, found = _rows(source), {}
    runs = {
        "trainer": lambda: _with_trainer(source, rows, folder / "trainer"),
        "trainer resumed": lambda: _with_trainer(
            source, rows, folder / "trainer", str(folder / "trainer/checkpoint-1")
        ),
        "accelerate": lambda: _with_accelerate(source, rows, folder / "accelerate", resume=False),
        "accelerate resumed": lambda: _with_accelerate(source, rows, folder / "accelerate", True),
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
    yield ranks.run(_on_two_ranks, 2, source, folder, timeout=400)
    shutil.rmtree(folder)


@pytest.mark.parametrize(("name", "state"), [("trainer", 2), ("accelerate", 2), ("strategy", 1)])
def test_fine_tuning_follows_torch_in_one_process(found, name, state):
    ours, start, expected = found[0][name], found[1]["start"], found[1]["torch"]
    assert ours["checksums"] == found[1][name]["checksums"]
    assert abs(ours["loss"] - expected["loss"]) < 0.01 * (start["loss"] - expected["loss"])
    moved = (expected["sample"] - start["sample"]).norm()
    assert (ours["sample"] - expected["sample"]).norm() < 0.02 * moved
    assert ours["state"] == pytest.approx(state, rel=0.03)


@pytest.mark.parametrize("name", ["trainer", "accelerate"])
def test_it_resumes_exactly(found, name):
    for rank in found:
        assert rank[f"{name} resumed"]["checksums"] == rank[name]["checksums"]


def test_save_pretrained_works_under_the_strategy(found):
    assert found[0]["reloaded"]["checksums"] == found[0]["strategy"]["checksums"]
