"""Stage 3 with transformers' models, PEFT and torch.compile, beside DDP."""

import copy
import functools
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from tests import ranks
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.habits.table import autocast
from tests.parallel.fsdp.habits.writes import Clip
from tests.parallel.fsdp.harness import Job, batch, snapshot, step

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "vocab_size": 33}


def _tokens(number):
    generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
    return torch.randint(3, 33, (2, 6), generator=generator).to(ranks.device())


def _fine_tuned(job, net, is_mixed=False):
    model, optimizer = job.wrap(net, ddp_only={"find_unused_parameters": True})
    for number in range(3):
        with autocast(is_mixed):
            loss = model(input_ids=_tokens(number), labels=_tokens(number)).loss
        step(optimizer, loss)
    return net.eval()


def llama_recomputes_generates_and_is_exported(job):
    import transformers

    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, tie_word_embeddings=True))
    net.gradient_checkpointing_enable()
    _fine_tuned(job, net)
    text = net.generate(_tokens(9), max_new_tokens=2 + 2 * dist.get_rank(), do_sample=False)
    with job.gathered(net), tempfile.TemporaryDirectory() as folder:
        net.save_pretrained(folder)
        loaded = type(net).from_pretrained(folder) if dist.get_rank() == 0 else None
    return net, text, loaded


def a_lora_is_trained_and_merged(job):
    import peft
    import transformers

    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=33, n_positions=8)
    lora = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
    net = _fine_tuned(job, peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora))
    with job.gathered(net):
        merged = copy.deepcopy(net).merge_and_unload()
        in_place = net.merge_and_unload()
    return merged, in_place, in_place(_tokens(9)).logits


def experts_train_under_autocast(job):
    import transformers

    experts = {"num_local_experts": 3, "num_experts_per_tok": 3, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**SMALL, **experts)
    return _fine_tuned(job, transformers.MixtralForCausalLM(config), is_mixed=True)


def _compiled(job, how, is_mixed=False):
    torch.compiler.reset()
    net = Clip().to(ranks.device())
    for part in net.layers if how == "blocks" else ():
        part.compile(backend="aot_eager")
    model, optimizer = job.wrap(net)
    model = torch.compile(model, backend="aot_eager") if how == "whole" and job.stage else model
    for number in range(3):
        with autocast(is_mixed):
            loss = model(batch(number)).float().square().mean()
        step(optimizer, loss)
    return net


def compiled_before_it_is_sharded(job):
    """A layer in no block runs first, so its hook is traced in the frame of the whole model."""
    torch.compiler.reset()
    net = harness.Net().to(ranks.device())
    harness.train(*job.wrap(torch.compile(net, backend="eager") if job.stage else net))
    return net


CASES = {
    compiled_before_it_is_sharded: 2e-5,
    llama_recomputes_generates_and_is_exported: 2e-5,
    a_lora_is_trained_and_merged: 2e-5,
    experts_train_under_autocast: 0.02,
    functools.partial(_compiled, how="whole"): 2e-5,
    functools.partial(_compiled, how="blocks", is_mixed=True): 0.02,
}


def _compare(case, tolerance):
    found, expected = (snapshot(case(Job(stage))) for stage in (3, 0))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def _all_cases():
    harness.quieten()
    return harness.failures((str(c), functools.partial(_compare, c, t)) for c, t in CASES.items())


def test_they_give_ddps_result():
    harness.require_none(ranks.run(_all_cases, 2, timeout=400))


def _looks_up_other_rows():
    """Under DDP the replicas would differ, so one process with all the tokens is the measure."""
    harness.quieten()
    results = []
    for is_alone in (True, False):
        job = Job(3)
        net = nn.Sequential(nn.Embedding(9, 7, max_norm=1.0), harness.Layer(), harness.Layer())
        alone = torch.optim.AdamW(net.parameters(), lr=0.05, eps=0.01, weight_decay=0.1)
        model, optimizer = (net.to(ranks.device()), alone) if is_alone else job.wrap(net)
        for number in range(3):
            tokens = torch.tensor([[8, number], [0, 4 + number]], device=ranks.device())
            step(optimizer, model(tokens if is_alone else tokens[dist.get_rank()]).square().mean())
        results.append(snapshot(net))
    torch.testing.assert_close(*results, atol=2e-5, rtol=2e-5)


def test_max_norm_shrinks_the_rows_that_any_rank_looked_up(on_devices):
    on_devices(_looks_up_other_rows, 2)
