"""Builds the tiny Hugging Face models that these tests load, and inspects the results."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import shardq8
from tests import ranks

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


def build(name, device="cpu", **changes):
    cls = getattr(transformers, MODELS[name][0])
    with torch.device(device):
        return cls(cls.config_class(**MODELS[name][1] | changes)).eval()


def from_pretrained(name, folder):
    return getattr(transformers, MODELS[name][0]).from_pretrained(folder, dtype=torch.float32)


def sharded(module, stage=3):
    if stage < 3:
        module.to(ranks.device())
    trained = [param for param in module.parameters() if param.requires_grad]
    on_gpu = {"device_ids": [ranks.device()]} if ranks.device().type == "cuda" else {}
    return shardq8.shard(module, torch.optim.AdamW(trained), stage, **on_gpu)


def whole_weights(module):
    with shardq8.gathered(module):
        return {name: each.to("cpu", copy=True) for name, each in module.state_dict().items()}


def logits_of(model):
    return model(input_ids=TOKENS, labels=TOKENS).logits


@contextlib.contextmanager
def bytes_read():
    sizes, read = [], os.preadv

    def counting(*args):
        sizes.append(count := read(*args))
        return count

    with mock.patch("os.preadv", counting):
        yield sizes


def tables_of_contents(folder):
    starts = (file.read_bytes()[:8] for file in folder.glob("*.safetensors"))
    return sum(9 + int.from_bytes(start, "little") for start in starts)


def on_rank_zero(write, *args):
    if dist.get_rank() == 0:
        write(*args)
    dist.barrier()
