"""Ranks that have transformers and DeepSpeed imported, and a tiny model for them to train.

The imports take longer than most tests, so one process makes them, and the ranks fork from that.
"""

import concurrent.futures
import copy
import functools
import gc
import importlib
import multiprocessing
import os

import torch
import torch.distributed as dist

from tests import ranks
from tests.optim.placement import deepspeed_on_cpu
from tests.optim.placement.common import joined

LR = 3e-3  # no optimizer's default


def run(function, size, *args, **options):
    """As `ranks.run`."""
    if options.get("transport") == "nccl":
        ranks.gpus_for(size)  # only this process can skip the test
    return call(ranks.run, _launched, size, function, args, **options)


def call(function, *args, **options):
    return _host().submit(function, *args, **options).result()


@functools.cache
def _host():
    return concurrent.futures.ProcessPoolExecutor(1, ranks.CONTEXT, initializer=_preload)


def _preload():
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)
    gc.disable()
    deepspeed_on_cpu.imported()  # Accelerate imports it wherever it is installed
    for name in ("trainer", "models.gpt2.modeling_gpt2", "models.gpt2.tokenization_gpt2"):
        importlib.import_module(f"transformers.{name}")
    for name in ("shardq8.integrations.transformers.trainer", "shardq8.transformers"):
        importlib.import_module(name)
    with_lora(tiny_model())  # peft then imports every quantization library that is installed
    gc.freeze()
    gc.enable()
    ranks.CONTEXT = multiprocessing.get_context("fork")


def _launched(function, args):
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    if dist.get_world_size() == 1:  # as under plain `python`
        dist.destroy_process_group()
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    return function(*args)


def shard(*args, **options):
    from shardq8.transformers import shard

    return shard(*args, **options)


def tiny_model(dropout=0.0):
    """Its output layer is tied to the embedding."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"
    return model


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=32, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(model, config)


def samples(count=48):
    rows = torch.randint(96, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer_for(folder, model=None, cls=None, given=None, **arguments):
    """`given` goes to the Trainer, and `arguments` to TrainingArguments."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    defaults = {
        "max_steps": 4,
        "learning_rate": LR,
        "adam_beta1": 0.8,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.3,
        "warmup_steps": 1,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": ranks.device().type == "cpu",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
    }
    args = TrainingArguments(str(folder), **defaults | copy.deepcopy(arguments))  # it edits them
    given = {"train_dataset": samples(), "eval_dataset": samples(4), **(given or {})}
    trainer = (cls or Trainer)(model or tiny_model(), args, **given)
    trainer.remove_callback(PrinterCallback)
    return trainer


def weights_of(model):
    params = ((name, p.detach()) for name, p in model.named_parameters() if p.requires_grad)
    return {name: joined(p) for name, p in params}


def in_large_layers(weights):
    """On two ranks, this is also each rank's bytes of 8-bit state, if embeddings have none."""
    return sum(w.numel() for name, w in weights.items() if ".h." in name and w.numel() >= 4096)


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return weights_of(trainer.model)


def assert_close(ours, expected, tolerance=2e-5):
    """Each step moves a weight by about LR."""
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance)


def assert_equal(ours, expected):
    assert_close(ours, expected, tolerance=0)


def distance(ours, expected, start):
    """As a share of how far training moved the weights."""
    ours, expected, start = (
        torch.cat([each[name].flatten().float() for name in expected])
        for each in (ours, expected, start)
    )
    return float((ours - expected).norm() / (expected - start).norm())
