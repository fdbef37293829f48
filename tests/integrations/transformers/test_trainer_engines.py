"""`shardq8.transformers.shard` in the Trainer's FSDP2 and DeepSpeed modes, against those alone."""

import re
import warnings

import pytest
import torch

import shardq8
from shardq8.cli import main
from tests.integrations.transformers import common as hf
from tests.integrations.transformers.common import shard, tiny_model, trained, trainer_for

EVERY_2 = {"save_strategy": "steps", "save_steps": 2}


def _follows_and_resumes(folder, mode, outcome, plain_mode=None):
    start = hf.weights_of(tiny_model())
    expected = outcome(trainer_for(folder, **plain_mode or mode))
    hf.assert_close(outcome(shard(trainer_for(folder, **mode), codec="fp32")), expected)

    ours = shard(trainer_for(folder, **mode, **EVERY_2), fp32_state=torch.nn.Embedding)
    whole = outcome(ours)
    assert 0 < hf.distance(whole, expected, start) < 0.05
    optimizer = ours.optimizer
    while not isinstance(optimizer, shardq8.AdamW8bit):
        optimizer = optimizer.optimizer
    assert shardq8.state_size(optimizer).codes == hf.in_large_layers(start)
    resumed = shard(trainer_for(folder, **mode), fp32_state=torch.nn.Embedding)
    hf.assert_equal(outcome(resumed, str(folder / "checkpoint-2")), whole)

    with pytest.raises(ValueError, match="does the sharding .* stage or compress"):
        shard(trainer_for(folder, **mode), stage=2, compress=True)
    return whole


def _under_fsdp2(folder, mode):
    return _follows_and_resumes(folder, mode, trained)


def _on_four_ranks(folder, mode, expected):
    trainer = trainer_for(folder, per_device_train_batch_size=1, **mode)
    weights = trained(shard(trainer, fp32_state=torch.nn.Embedding), str(folder / "checkpoint-2"))
    assert hf.distance(weights, expected, hf.weights_of(tiny_model())) < 0.01


@pytest.mark.nccl
@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_fsdp2(kind, tmp_path, capsys):
    """Accelerate has that mode only on GPUs."""
    mode = {"fsdp": True, "fsdp_config": {"state_dict_type": kind}}
    weights = hf.run(_under_fsdp2, 2, tmp_path, mode, transport="nccl")[0]
    hf.run(_on_four_ranks, 4, tmp_path, mode, weights, transport="nccl")
    status, printed = main(["inspect", str(tmp_path / "checkpoint-2")]), capsys.readouterr()
    if kind == "FULL_STATE_DICT":
        assert status == 0
        assert re.search(r"optimizer.bin: shardq8\n.*lattice +4 +49,152 ", printed.out, re.DOTALL)
    else:
        assert status == 1
        assert "does not read" in printed.err


def _in_accelerates_fsdp2():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    found = []
    for cls in (torch.optim.AdamW, shardq8.AdamW8bit):
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
        with pytest.raises(ValueError, match="uses FSDP.* shardq8.AdamW8bit"):
            shard(accelerator)
        with pytest.raises(ValueError, match="uses FSDP.* shardq8.AdamW8bit"):
            shard(accelerator, stage=3)
        model = tiny_model()
        model, optimizer = accelerator.prepare(model, cls(model.parameters(), hf.LR, eps=1e-5))
        for sample in hf.samples(2):
            row = sample["input_ids"][None].to(accelerator.device)
            accelerator.backward(model(row, labels=row).loss)
            optimizer.step()
            optimizer.zero_grad()
        found.append(hf.weights_of(model))
    assert 0 < hf.distance(found[1], found[0], hf.weights_of(tiny_model())) < 0.05


@pytest.mark.nccl
def test_an_accelerator_in_fsdp2_mode_works_as_the_refusals_advise():
    hf.run(_in_accelerates_fsdp2, 2, transport="nccl")


def _under_deepspeed(folder, zero):
    from deepspeed.utils import safe_get_full_fp32_param

    def outcome(trainer, resume=None):
        trainer.train(resume)
        params = trainer.model.named_parameters()
        return {name: safe_get_full_fp32_param(param).clone() for name, param in params}

    warnings.filterwarnings("ignore", "`torch.distributed.*_tensor` is deprecated")  # DeepSpeed's
    warnings.filterwarnings("error", "Parameters below min_8bit_size")
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = dict.fromkeys(auto, "auto") | {"zero_optimization": zero}
    plain = {"deepspeed": config | {"zero_force_ds_cpu_optimizer": False}}
    _follows_and_resumes(folder, {"deepspeed": config}, outcome, plain)
    with pytest.raises(ValueError, match='has an "optimizer"'):
        shard(trainer_for(folder, deepspeed=config | {"optimizer": {"type": "AdamW"}}))


@pytest.mark.parametrize(
    "zero", [{"stage": 2, "offload_optimizer": {"device": "cpu"}}, {"stage": 3}], ids=["2", "3"]
)
def test_deepspeed(zero, tmp_path):
    hf.run(_under_deepspeed, 2, tmp_path, zero)
