"""Draws a job, saves it at many moments, and compares each resume with the run that went on.

Run `python -m tests.integrations.lightning.resumes --jobs 200` for more jobs than the tests draw.
"""

import argparse
import dataclasses
import datetime
import functools
import importlib
import logging
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests import ranks
from tests.integrations.lightning import loaders
from tests.integrations.lightning.common import trainer
from tests.models import assert_identical

HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_backward",
    "on_before_optimizer_step",
    "after_the_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)
POLICIES = {
    "steps": {"every_n_train_steps": 1},
    "time": {"train_time_interval": datetime.timedelta(0)},
    "epochs": {"save_on_train_epoch_end": True},
    "validation": {"monitor": "validation", "save_on_train_epoch_end": False},
}


@dataclasses.dataclass(frozen=True)
class Job:
    loader: str = "shuffled"
    package: str = "lightning.pytorch"
    stage: int = 1
    layout: str = "single"
    policy: str = "steps"
    callback: str = "ModelCheckpoint"
    accumulate: int = 1
    manual: bool = False
    val_check_interval: float = 1.0
    sanity_steps: int = 0
    validation_workers: bool = False
    limit: int | None = None
    reload: int = 0
    asks_for_steps: bool = False
    max_steps: int = -1

    @classmethod
    def draw(cls, chance, **fixed):
        layout = chance.choice(["single", "sharded"])
        drawn = {
            "loader": chance.choice(list(loaders.KINDS)),
            "package": chance.choice(["lightning.pytorch", "pytorch_lightning"]),
            "stage": chance.choice([1, 2, 3]),
            "layout": layout,
            "policy": chance.choice(list(POLICIES)),
            "callback": chance.choice(["ModelCheckpoint", "QuantizedCheckpoint"]),
            "accumulate": chance.choice([1, 2, 3]),
            "manual": chance.random() < 0.15,
            "val_check_interval": chance.choice([1.0, 2, 3]),
            "sanity_steps": chance.choice([0, 1]),
            "validation_workers": chance.random() < 0.15,
            "limit": chance.choice([None, None, 5]),
            "reload": chance.choice([0, 0, 1, 2]),
            "asks_for_steps": chance.random() < 0.3,
            "max_steps": chance.choice([-1, 100]),
        }
        if drawn["reload"]:  # torch takes 5 s to end each persistent worker that Lightning drops
            drawn["validation_workers"] = False
            drawn["reload"] *= "persistent" not in (drawn | fixed)["loader"]
        return cls(**drawn | fixed)


class Sensitive:
    """Its result depends on the data, on every generator, on metrics and on hooks."""

    def __init__(self, job):
        super().__init__()
        self.job, self.seen, self.automatic_optimization = job, [], not job.manual
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(2, 64), nn.Dropout(), nn.Linear(64, 64))
        self.register_buffer("running", torch.zeros(()))

    def train_dataloader(self):
        return loaders.KINDS[self.job.loader](importlib.import_module(self.job.package))

    def val_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        samples = loaders.Numbers(4, noisy=False)
        return DataLoader(samples, 2, **workers if self.job.validation_workers else {})

    def training_step(self, batch, batch_idx):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        self.seen.append((self.current_epoch, batch_idx, batch.tolist()))
        self.running.mul_(0.9).add_(batch_idx)  # as a batch norm's mean
        noise = random.random() + np.random.random() + torch.rand(()).item()
        loss = (self.net(batch.sin()) - noise).square().mean()
        self.log("training", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
        if self.job.manual:
            self.manual_backward(loss)
            if (batch_idx + 1) % self.job.accumulate == 0 or self.trainer.is_last_batch:
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        for callback in self.trainer.callbacks:
            getattr(callback, "after_the_step", lambda _: None)(self.trainer)

    def validation_step(self, batch):
        self.log("validation", self.net(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        if self.job.asks_for_steps:
            assert self.trainer.estimated_stepping_batches
        optimizer, kinds = torch.optim.AdamW(self.parameters(), 0.01), torch.optim.lr_scheduler
        if self.job.manual:
            return optimizer
        return [optimizer], [
            {"scheduler": kinds.ExponentialLR(optimizer, 0.99), "interval": "step"},
            kinds.ExponentialLR(optimizer, 0.9),
            {"scheduler": Following(optimizer), "monitor": "training_epoch"},
            {"scheduler": Following(optimizer), "monitor": "validation", "strict": False}
            | {"interval": "step"},
        ]


class Following(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """Every call, and every bit of the metric, shows in the learning rate."""

    def step(self, metric):
        self.optimizer.param_groups[0]["lr"] *= 0.99 - 0.01 * float(metric.sin())


@functools.cache
def _classes(name):
    package = importlib.import_module(name)

    class Module(Sensitive, package.LightningModule):
        pass

    class Counter(package.Callback):
        """Counts as EarlyStopping does."""

        def __init__(self):
            self.counts = {"validations": 0, "epoch ends": 0}

        def on_validation_end(self, trainer, module):
            self.counts["validations"] += not trainer.sanity_checking

        def on_train_epoch_end(self, trainer, module):
            self.counts["epoch ends"] += 1

        def state_dict(self):
            return self.counts

        def load_state_dict(self, state):
            self.counts = state

    class Saver(package.callbacks.Checkpoint):
        """Calls `trainer.save_checkpoint` from any hook, with the given chance."""

        def __init__(self, folder, chance, share):
            self.folder, self.chance, self.share, self.calls = folder, chance, share, 0
            for hook in HOOKS:
                setattr(self, hook, functools.partial(self.save, hook))

        def save(self, hook, trainer, *_):
            self.calls += 1
            share = self.share * (3 if "batch" not in hook and "step" not in hook else 1)
            if self.chance.random() < share and not trainer.sanity_checking:
                trainer.save_checkpoint(self.folder / f"{self.calls}-{hook}.ckpt")

    return package, Module, Counter, Saver


def ours(job):
    modules = ["shardq8", "shardq8.callbacks"]
    modules = modules if job.package == "lightning.pytorch" else ["shardq8.pytorch_lightning"] * 2
    strategies, callbacks = map(importlib.import_module, modules)
    return strategies.ShardQ8Strategy, callbacks.QuantizedCheckpoint


def run(job, folder=None, ckpt_path=None, seed=0, share=0.0, strategy=None, **options):
    """With a folder it saves there, by the job's policy and from a share of all hooks."""
    package, module, counter, saver = _classes(job.package)
    size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed + rank)
    strategy_class, quantized = ours(job)
    callbacks = [counter()]
    if folder:
        policy = POLICIES[job.policy] | {"save_top_k": -1}
        if job.callback == "ModelCheckpoint":
            callbacks.append(package.callbacks.ModelCheckpoint(folder, **policy))
        else:
            callbacks.append(quantized(folder, background=job.layout == "sharded", **policy))
        callbacks.append(saver(folder, random.Random(seed), share))
    settings = {
        "callbacks": callbacks,
        "max_epochs": 3,
        "max_steps": job.max_steps,
        "accumulate_grad_batches": 1 if job.manual else job.accumulate,
        "val_check_interval": job.val_check_interval,
        "num_sanity_val_steps": job.sanity_steps,
        "limit_train_batches": job.limit,
        "reload_dataloaders_every_n_epochs": job.reload,
        "use_distributed_sampler": True,
    }
    strategy = strategy or strategy_class(job.stage, checkpoint_layout=job.layout)
    fitted = trainer(strategy, size, package, **settings | options)
    fitted.fit(module(job), ckpt_path=ckpt_path, weights_only=True)
    return fitted


def outcome(fitted):
    weights = fitted.lightning_module.state_dict()
    return {
        "weights": {k: v.to_local() if hasattr(v, "to_local") else v for k, v in weights.items()},
        "lr": fitted.optimizers[0].param_groups[0]["lr"],
        "steps": (fitted.global_step, fitted.fit_loop.epoch_loop._batches_that_stepped),
        "epoch": fitted.current_epoch,
        "counts": fitted.callbacks[0].counts,
    }


def assert_goes_on(resumed, unbroken):
    seen, whole = resumed.lightning_module.seen, unbroken.lightning_module.seen
    assert seen == whole[len(whole) - len(seen) :], (seen[:1], whole[len(whole) - len(seen) :][:1])
    unused = {} if seen else {"lr": None}  # a run with no epoch left steps no scheduler
    assert_identical(outcome(resumed) | unused, outcome(unbroken) | unused)


def quiet():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for ours_alone in ("The data cannot go on", "The run resumed", ".*not resumable"):
        warnings.filterwarnings("error", ours_alone)


def _saved_in(folder):
    if dist.is_initialized():
        dist.barrier()
    return sorted(folder.glob("*.ckpt"))


def check(job, folder, chance, resumes=2):
    """Each resume saves too, and the run then goes on from the first of those checkpoints."""
    unbroken = run(job, folder / "0", share=0.04)
    saved = _saved_in(folder / "0")
    for number, path in enumerate(chance.sample(saved, min(resumes, len(saved))), 1):
        paths, again = [path], folder / str(number)
        try:
            assert_goes_on(run(job, again, path, seed=10 * number, share=0.04), unbroken)
            for later in sorted(_saved_in(again), key=lambda each: each.stat().st_mtime)[:1]:
                paths.append(later)
                assert_goes_on(run(job, None, later, seed=99), unbroken)
        except Exception as error:
            error.add_note(f"{job}, resumed from {[each.name for each in paths]}")
            raise


def check_drawn(folder, seeds, resumes=2, **fixed):
    quiet()
    for seed in seeds:
        chance, kinds = random.Random(seed), list(loaders.KINDS)
        job = Job.draw(chance, **{"loader": kinds[seed % len(kinds)]} | fixed)
        check(job, folder / str(seed), chance, resumes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("jobs", 50), ("seed", 0), ("ranks", 1), ("resumes", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        details = Path(scratch), range(given.seed, given.seed + given.jobs), given.resumes
        ranks.run(check_drawn, given.ranks, *details, timeout=60 * given.jobs)
    print(f"{given.jobs} jobs resumed to the bits of the runs that went on.")


if __name__ == "__main__":
    from tests.integrations.lightning import (
        resumes,  # under this name the ranks can import its functions
    )

    resumes.main()
