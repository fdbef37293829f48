"""Tiny transformers models, and what the tests of exports do with them."""

import os
import shutil
import sys
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardq8
from shardq8.cli import main
from tests import ranks

_SIZES = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = {**_SIZES, "intermediate_size": 24, "num_key_value_heads": 2}
_T5 = {"vocab_size": 67, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}
MODELS = {
    "GPT2LMHeadModel": {**_SIZES, "bos_token_id": 0, "eos_token_id": 0},
    "T5ForConditionalGeneration": {**_T5, "decoder_start_token_id": 0},
    "LlamaForCausalLM": _LLAMA,
    "MixtralForCausalLM": {**_LLAMA, "num_local_experts": 3},
}
TOKENS = torch.arange(1, 13).view(2, 6)


def build(name="LlamaForCausalLM", seed=0, **changes):
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**MODELS.get(name, _LLAMA) | changes)).eval()
    if model.can_generate():
        model.generation_config.max_new_tokens = 5
    return model


def sharded(module, stage=3):
    trained = [param for param in module.to(ranks.device()).parameters() if param.requires_grad]
    return shardq8.shard(module, torch.optim.AdamW(trained), stage)


def content(folder):
    return {
        str(path.relative_to(folder)): (
            load_file(path) if path.suffix == ".safetensors" else path.read_text()
        )
        for path in folder.rglob("*.*")
    }


def on_rank_0(action, *arguments):
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def states_during(folder, save, copies):
    """Copies the folder whenever a file operation has changed it, as a kill would leave it."""
    seen = {}

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in {"replace", "unlink", "remove", "fsync"}:
            state = frozenset((each.name, each.stat().st_ino) for each in os.scandir(folder))
            if state not in seen:
                seen[state] = shutil.copytree(folder, copies / str(len(seen)))

    sys.setprofile(watch)
    try:
        save()
    finally:
        sys.setprofile(None)
    return list(seen.values())


def error_of_convert(root, source, out, *options):
    with mock.patch("sys.stderr") as errors:
        status = main(["convert", str(root / source), str(out), "--to=safetensors", *options])
    return "".join(call.args[0] for call in errors.write.call_args_list) if status else None
