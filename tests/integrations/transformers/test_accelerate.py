"""`shardq8.transformers.shard` on an Accelerator, against a plain one."""

import copy
import os
import pathlib
import signal

import pytest
import torch

import shardq8
from shardq8.errors import LoneCallError
from tests.checkpoint.common import snapshot
from tests.integrations.transformers import common as hf
from tests.models import assert_identical


class _Job:
    def __init__(self, sharding=None, cls=torch.optim.AdamW, **settings):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **settings)
        if sharding is not None:
            hf.shard(self.accelerator, **sharding)
        self.module = hf.tiny_model()
        optimizer = cls(self.module.parameters(), lr=hf.LR, eps=1e-5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        prepared = self.accelerator.prepare(optimizer, self.module, schedule)
        self.optimizer, self.model, self.schedule = prepared

    def train(self, *steps, clips=True):
        accelerator = self.accelerator
        rows = torch.stack([each["input_ids"] for each in hf.samples()]).view(-1, 2, 2, 8)
        for batch in rows[list(steps)].flatten(0, 1):
            own = batch[accelerator.process_index :: accelerator.num_processes]
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(own, labels=own).loss)
                if clips and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        return hf.weights_of(self.module)

    def load(self, folder=None):
        self.accelerator.load_state(folder, strict=False)  # its file holds a tied weight only once
        return self


def _trains(folder):
    expected = _Job().train(0, 1, 2)
    for stage in (1, 2):
        job = _Job({"stage": stage, "codec": "fp32"})
        hf.assert_close(job.train(0, 1, 2), expected)
        assert job.accelerator.unwrap_model(job.model) is job.module
        size = shardq8.state_size(job.optimizer)
        assert size.bytes / size.fp32_bytes == pytest.approx(0.5, rel=0.05)
    job = _Job({"stage": 2, "codec": "fp32", "step_in_backward": True})
    hf.assert_close(job.train(0, 1, 2, clips=False), _Job().train(0, 1, 2, clips=False))

    for name, job in {
        "sharded": lambda: _Job({"stage": 2}),
        "unsharded": lambda: _Job(cls=shardq8.AdamW8bit),
    }.items():
        first = job()
        for step in (0, 1):  # the second save replaces the first
            first.train(step)
            first.accelerator.save_state(folder / name)
            first.accelerator.wait_for_everyone()
        hf.assert_equal(job().load(folder / name).train(2), whole := first.train(2))
        if name == "sharded":
            result = whole

    stray = torch.optim.AdamW(hf.tiny_model().parameters())
    with pytest.raises(ValueError, match="Prepare the model first"):
        _Job({}).accelerator.prepare(stray)
    return result


def _resumes(folder, expected):
    weights = _Job({}).load(folder / "sharded").train(2)
    assert hf.distance(weights, expected, hf.weights_of(hf.tiny_model())) < 0.002


def test_it_trains_as_a_plain_accelerator_does_and_resumes_on_fewer_ranks(tmp_path):
    hf.run(_resumes, 1, tmp_path, hf.run(_trains, 2, tmp_path)[0])


def _held(job):
    return [snapshot(job.module, job.optimizer), copy.deepcopy(job.schedule.state_dict())]


def _makes_mistakes(folder):
    os.chdir(folder)
    os.environ["HOME"] = str(folder / "home")
    job = _Job({"stage": 2})
    accelerator = job.accelerator
    for step, name in enumerate(("save_state", "load_state")):
        if accelerator.is_main_process:
            with pytest.raises(LoneCallError, match=f"{name} must be called on every rank"):
                getattr(accelerator, name)("alone")
        job.train(step)
    assert not os.path.exists("alone")

    accelerator.save_state("~/saved")
    assert not os.path.exists("~")
    expected = job.train(2)
    hf.assert_equal(_Job({"stage": 2}).load("~/saved").train(2), expected)

    # To Accelerate's project folder, and so to all that is saved there, ~ is an ordinary name.
    first = _Job({}, **_numbered("~/project"))
    first.train(0)
    first.accelerator.save_state()
    assert not (folder / "home/project").exists()
    hf.assert_equal(_Job({}, **_numbered("~/project")).load().train(1), first.train(1))

    # Accelerate counts such objects last, when it has loaded all else.
    accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))
    before = _held(job)
    with pytest.raises(RuntimeError, match="Number of custom checkpoints"):
        job.load("~/saved")
    assert_identical(_held(job), before)


def test_lone_calls_a_tilde_and_a_refused_load_do_no_harm(tmp_path):
    hf.run(_makes_mistakes, 2, tmp_path)


def _numbered(folder):
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    return {"project_config": project}


def _killed_in_second_save(folder, kind):
    job = _Job({}, **_numbered(folder) if kind == "numbered" else {})
    job.train(0)
    job.accelerator.save_state(folder)
    job.train(1)
    if kind == "moving":  # once the new weights have replaced the old
        replace = pathlib.Path.replace

        def replace_and_die(path, target):
            replace(path, target)
            if target.name == "model.safetensors":
                os.kill(os.getpid(), signal.SIGKILL)

        pathlib.Path.replace = replace_and_die
    else:  # the schedule is saved after the weights
        job.schedule.state_dict = lambda: os.kill(os.getpid(), signal.SIGKILL)
    job.accelerator.save_state(folder)


def _recovers(folder, kind):
    settings = _numbered(folder) if kind == "numbered" else {}
    job = _Job({}, **settings).load(None if settings else folder)
    done = (0, 1) if kind == "moving" else (0,)
    hf.assert_equal(job.train(2), _Job({}).train(*done, 2))
    job.accelerator.project_configuration.iteration = 1
    job.accelerator.save_state(folder)


@pytest.mark.parametrize("kind", ["named", "moving", "numbered"])
def test_a_killed_save_leaves_a_whole_one(kind, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert hf.run(_killed_in_second_save, 1, tmp_path, kind, may_die=True) == [None]
    hf.run(_recovers, 1, tmp_path, kind)
    assert (tmp_path / "notes.txt").exists()
    folders = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_dir()]
    assert folders == (["checkpoints", "checkpoints/checkpoint_1"] if kind == "numbered" else [])
