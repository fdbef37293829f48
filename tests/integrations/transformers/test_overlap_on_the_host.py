"""`offload="all"` with `overlap_step` under the Trainer, and with one optimizer over two models."""

import pytest
import torch
from torch import nn

from tests.integrations.transformers import common as hf
from tests.parallel.fsdp.harness import Net, batch, snapshot
from tests.parallel.fsdp.late_steps import steps_only_when_awaited

ALL = {"stage": 3, "offload": "all", "master_weights": True}


def _trainer(folder, overlap_step):
    """It accumulates, clips, schedules, evaluates and saves."""
    model = hf.tiny_model().bfloat16()
    every_other = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps"}
    trainer = hf.trainer_for(folder, gradient_accumulation_steps=2, eval_steps=3, **every_other)
    given = model, trainer.args, None, trainer.train_dataset, trainer.eval_dataset
    options = ALL | {"blocks": "transformer.h.*", "overlap_step": overlap_step}
    return hf.shard(type(trainer), **options)(*given)


def _trained(folder, overlap_step, resume=None):
    (trainer := _trainer(folder, overlap_step)).train(resume_from_checkpoint=resume)
    return snapshot(trainer.model)


def _two_models(overlap_step):
    from accelerate import Accelerator

    hf.shard(accelerator := Accelerator(), **ALL, overlap_step=overlap_step)
    torch.manual_seed(0)
    both = nn.ModuleList([Net(), Net(depth=3)])
    first, second, optimizer = accelerator.prepare(*both, torch.optim.AdamW(both.parameters()))
    for number in range(2):
        accelerator.backward(second(first(batch(number, rank=0))).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(both)


def _same_bits(folder):
    expected, expected_of_two = _trained(folder / "plain", False), _two_models(False)
    with steps_only_when_awaited() as worker:
        hf.assert_equal(_trained(folder, True), expected)
        assert worker.submitted == 4 * 2, "for each step, the block and the rest"
        hf.assert_equal(_trained(folder, True, folder / "checkpoint-2"), expected)
        assert worker.submitted == 6 * 2
        hf.assert_equal(_two_models(True), expected_of_two)
        assert worker.submitted == 6 * 2 + 2 * (3 + 4)


@pytest.mark.nccl
def test_overlap_step_changes_no_bit(tmp_path):
    hf.run(_same_bits, 1, tmp_path, transport="nccl")
