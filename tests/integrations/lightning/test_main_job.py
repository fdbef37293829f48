"""The demo's model and text under `ShardQ8Strategy`, on two GPUs. Any race fails these."""

import itertools
import sys
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from shardq8 import AdamW8bit, ShardQ8Strategy
from shardq8.kernels.cuda.driver import Module
from tests import pretend_gpu, programs, ranks
from tests.integrations.lightning.common import trainer
from tests.models import assert_identical

pytestmark = pytest.mark.nccl
STAGES_AND_LAYOUTS = list(itertools.product((1, 2, 3), ("single", "sharded")))


def _fit(stage, epochs, layout="single", resume=None):
    sys.path.insert(0, str(programs.ROOT / "examples"))
    import tiny_lm
    from train_lightning import LanguageModel

    torch.manual_seed(0 if resume is None else 1)
    module = LanguageModel()
    strategy = ShardQ8Strategy(stage, checkpoint_layout=layout)
    options = {"use_distributed_sampler": True, "gradient_clip_val": 1.0}
    if torch.cuda.device_count() < 2:  # the ranks share it, as if from two hosts
        options |= {"devices": 1, "num_nodes": 2}
    run = trainer(strategy, max_epochs=epochs, limit_val_batches=0, **options)
    windows = tiny_lm.random_windows(tiny_lm.read_text(None), count=12, length=64, seed=0)
    run.fit(module, DataLoader(windows, batch_size=2), ckpt_path=resume)
    return run, module


def _held(run, module):
    """This rank's weights and state."""
    (optimizer,) = run.optimizers
    weights = [getattr(param, "to_local", param.detach)() for param in module.parameters()]
    assert isinstance(optimizer, AdamW8bit)
    return weights, list(optimizer.state.values())


def _unbroken_and_stopped(folder):
    results = {}
    for stage in (1, 2, 3):
        with mock.patch.object(
            Module, "launch", autospec=True, side_effect=Module.launch
        ) as launch:
            run, module = _fit(stage, 2)
        assert launch.call_count >= 2 * run.global_step, "each step is two of our CUDA kernels"
        results[stage] = _held(run, module)
        final_loss = run.callback_metrics["mean_loss"]
        run, _ = _fit(stage, 1)
        assert final_loss < run.callback_metrics["mean_loss"] - 0.2
        for layout in ("single", "sharded"):
            run.strategy.checkpoint_layout = layout
            run.save_checkpoint(folder / f"{stage}-{layout}")
    return results


def _resumed(folder):
    results = {}
    for stage, layout in STAGES_AND_LAYOUTS:
        assert (folder / f"{stage}-{layout}").is_dir() == (layout == "sharded")
        run, module = _fit(stage, 2, layout, folder / f"{stage}-{layout}")
        assert run.global_step == 6
        results[stage, layout] = _held(run, module)
    return results


def test_it_stops_and_resumes_bit_for_bit_at_every_stage_from_both_layouts(tmp_path):
    unbroken = ranks.run(_unbroken_and_stopped, 2, tmp_path, transport="nccl", timeout=300)
    resumed = ranks.run(_resumed, 2, tmp_path, transport="nccl", timeout=300)
    for rank, (stage, layout) in itertools.product((0, 1), STAGES_AND_LAYOUTS):
        assert_identical(resumed[rank][stage, layout], unbroken[rank][stage])


def test_the_example_launches_itself_and_says_what_happened(tmp_path):
    variables = {} if torch.cuda.device_count() >= 2 else pretend_gpu.environment()
    options = ("--dir", tmp_path, "--epochs=1", "--steps-per-epoch=2", "--stage=2")
    output = programs.run(sys.executable, "examples/train_lightning.py", *options, **variables)
    line = "shardq8: AdamW -> AdamW8bit (lattice); stage 2; 2 ranks over nccl; back end cuda\n"
    assert output.count("shardq8: ") == output.count(line) == 1
    assert "Steps up to 2" in output
