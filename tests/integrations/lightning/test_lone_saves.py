"""`trainer.save_checkpoint` on one rank raises, and never hangs."""

import os

import pytest
import torch
import torch.distributed as dist

from shardq8 import LoneCallError, ShardQ8Strategy
from tests import ranks
from tests.integrations.lightning.common import Plain, fit


class SavesAlone(Plain):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.errors = folder, []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.is_global_zero and self.global_step == 2:
            with pytest.raises(LoneCallError) as caught:
                self.trainer.save_checkpoint(self.folder / "alone")
            self.errors.append(str(caught.value))

    def on_save_checkpoint(self, checkpoint):
        dist.all_reduce(torch.ones(1, device=ranks.device()))  # a lone call must not get here


def _alone(folder):
    fitted = fit(module := SavesAlone(folder), ShardQ8Strategy())
    fitted.save_checkpoint(folder / "together")
    if fitted.is_global_zero:  # the other rank exits
        with pytest.raises(LoneCallError) as caught:
            fitted.save_checkpoint(folder / "alone")
        module.errors.append(str(caught.value))
    return module.errors


def test_a_save_on_rank_zero_alone_names_the_call_and_training_can_go_on(on_devices, tmp_path):
    (in_fit, after_fit), _ = on_devices(_alone, 2, tmp_path)
    assert "trainer.save_checkpoint must be called on every rank" in in_fit
    assert "trainer.save_checkpoint must be called on every rank" in after_fit
    assert os.listdir(tmp_path) == ["together"]


def _with_a_failing_hook(path):
    fitted = fit(module := Plain(), ShardQ8Strategy(), max_epochs=1)
    module.on_save_checkpoint = lambda checkpoint: 1 / (1 - dist.get_rank())
    with pytest.raises(ZeroDivisionError):
        fitted.save_checkpoint(path)
    del module.on_save_checkpoint
    fitted.save_checkpoint(path)


def test_a_hook_that_raises_on_one_rank_after_fit_raises_on_all(on_devices, tmp_path):
    on_devices(_with_a_failing_hook, 2, tmp_path / "ckpt")
    assert torch.load(tmp_path / "ckpt", "cpu")["global_step"] == 4
