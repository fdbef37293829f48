"""Signals a job at a random time, resumes it, and compares it with a run that never stopped.

Run `python -m tests.integrations.lightning.signals` for 50 signals. SLURM is played by its
environment variables and a stand-in `scontrol`, which ends the job with SIGTERM as a requeue does.
"""

import argparse
import collections
import logging
import os
import random
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

import shardq8
from shardq8.callbacks import QuantizedCheckpoint
from tests import programs, ranks
from tests.integrations.lightning.common import Plain, trainer
from tests.models import assert_identical

REQUEUE, TERM = signal.SIGUSR1, signal.SIGTERM
EPOCHS, BATCHES = 3, 8


class Job(Plain):
    """Its result depends on every generator, on the order of the data, and on both schedulers."""

    def __init__(self, pause=0.0):
        super().__init__()
        self.pause, self.seen = pause, []

    def train_dataloader(self):
        count = 2 * BATCHES * self.trainer.world_size
        samples = torch.from_numpy(np.random.default_rng(0).random((count, 64), np.float32))
        return DataLoader(samples, batch_size=2, shuffle=self.trainer.world_size > 1)

    def val_dataloader(self):
        return DataLoader(Job.train_dataloader(self).dataset, batch_size=2)

    def training_step(self, batch):
        time.sleep(self.pause)
        noise = torch.rand(64, device=self.device) * random.random() * np.random.random()
        return super().training_step(batch + noise)

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx))

    def validation_step(self, batch):
        time.sleep(2 * self.pause)
        super().validation_step(batch)

    def configure_optimizers(self):
        optimizer, schedulers = self.adamw(self.parameters()), torch.optim.lr_scheduler
        # With this threshold nothing is an improvement, so each call after the first shows.
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.99)
        each_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"}
        return [optimizer], [each_step, {"scheduler": plateau, "monitor": "loss"}]


class Setup(NamedTuple):
    stage: int = 1
    layout: str = "single"
    save_every: int = 3


SETUPS = [Setup(stage, layout) for stage in (1, 2) for layout in ("single", "sharded")]


def enter_slurm(folder):
    """Makes this process a task of job 77, whose requeues are listed in `folder`/requeues."""
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(SLURM_JOB_ID="77", SLURM_JOB_NAME="job", SLURM_NTASKS=str(size))
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_NODEID="0")
    os.environ.update(SLURM_NTASKS_PER_NODE=str(size), PATH=f"{folder}:{os.environ['PATH']}")
    tasks = [None] * size
    with torch.accelerator.device_index(ranks.device().index):
        dist.all_gather_object(tasks, (os.getpid(), programs.free_port()))
    if rank == 0:
        pids = " ".join(str(pid) for pid, _ in tasks)
        (folder / "scontrol").write_text(
            f'#!/bin/sh\ncd "$(dirname "$0")"\necho "$@" >> requeues\n'
            f"[ -e refuses ] && exit 1\nkill -TERM {pids}\n"
        )
        (folder / "scontrol").chmod(0o755)
    os.environ["MASTER_PORT"] = str(tasks[0][1])
    if dist.get_backend() == "gloo":  # Lightning then connects the ranks, by a TCP store
        dist.barrier()
        dist.destroy_process_group()


def run(module, folder, setup, *callbacks, ckpt_path=None, seed=0, **options):
    """Returns the Trainer, and whether it was stopped."""
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed + int(os.environ["SLURM_PROCID"]))
    saver = QuantizedCheckpoint(
        folder,
        every_n_train_steps=setup.save_every,
        save_last=True,
        save_on_exception=True,
        background=setup.layout == "sharded",
    )
    job = trainer(
        shardq8.ShardQ8Strategy(setup.stage, checkpoint_layout=setup.layout),
        int(os.environ["SLURM_NTASKS"]),
        plugins=[SLURMEnvironment()],
        callbacks=[*callbacks, saver],
        default_root_dir=folder,
        use_distributed_sampler=True,
        **{"max_epochs": EPOCHS, "accumulate_grad_batches": 2, "val_check_interval": 6, **options},
    )
    try:
        job.fit(module, ckpt_path=ckpt_path)
    except SIGTERMException:
        return job, True
    return job, False


def outcome(job):
    return {
        "weights": job.lightning_module.state_dict(),
        "state": list(job.optimizers[0].state.values()),
        "lr": job.optimizers[0].param_groups[0]["lr"],
        "progress": (job.global_step, job.current_epoch),
    }


def stop_and_resume(make, folder, setup, sender, signum, unbroken, **options):
    """Returns how many batches ran before the stop. A resumed run that differs raises."""
    first, was_stopped = run(make(), folder, setup, sender, **options)
    assert was_stopped
    # As in a requeued job, Lightning finds `hpc_ckpt` by itself.
    path = None if signum == REQUEUE else folder / "last.ckpt"
    second, _ = run(make(), folder, setup, ckpt_path=path, seed=100, **options)
    before, after, whole = (job.lightning_module.seen for job in (first, second, unbroken))
    assert before + after == whole
    assert_identical(outcome(second), outcome(unbroken))
    return len(before)


class AfterDelay(pl.Callback):
    """Sends from another thread, so the signal finds the rank anywhere."""

    def __init__(self, signum, delay, repeats):
        self.signum, self.delay, self.repeats = signum, delay, repeats
        self.hurry, self.found_in = threading.Event(), None

    def on_train_start(self, trainer, module):
        self.thread = threading.Thread(target=self.send, args=(trainer,))
        self.thread.start()

    def send(self, trainer):
        self.hurry.wait(self.delay)
        self.found_in = "validation" if trainer.validating else "training"
        for _ in range(self.repeats):
            os.kill(os.getpid(), self.signum)
            self.hurry.wait(0.12)

    def finish(self, *_):
        """Outside `fit` no handler would catch it."""
        self.hurry.set()
        self.thread.join()

    on_exception = finish

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == EPOCHS - 1:
            self.finish()


def signal_at_random(folder, count, seed, setups=SETUPS, pause=0.02):
    enter_slurm(folder)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    chance, unbroken, results = random.Random(seed), {}, []
    for number in range(count):
        setup = chance.choice(setups)
        if setup not in unbroken:
            start = time.monotonic()
            job, _ = run(Job(pause), folder / f"unbroken-{number}", setup)
            unbroken[setup] = job, time.monotonic() - start
        job, seconds = unbroken[setup]
        signum, target = chance.choice([REQUEUE, TERM]), chance.choice([None, *range(size)])
        repeats = chance.choice([1, 2]) * (target in (None, rank))
        sender = AfterDelay(signum, chance.random() * seconds * 0.8, repeats)
        pauses = iter([pause, 0.0])
        batches = stop_and_resume(
            lambda pauses=pauses: Job(next(pauses)),
            folder / str(number),
            setup,
            sender,
            signum,
            job,
        )
        results.append(
            (signum.name, "all ranks" if target is None else "one rank", sender.found_in, batches)
        )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        details = (Path(scratch), arguments.signals, arguments.seed)
        results, _ = ranks.run(signal_at_random, 2, *details, timeout=120 + 30 * arguments.signals)
    *kinds, stops = zip(*results, strict=True)
    print(f"{len(results)} signals each left a checkpoint that resumed bit for bit.")
    for kind in kinds:
        print(", ".join(f"{name}: {n}" for name, n in sorted(collections.Counter(kind).items())))
    print(f"The runs stopped after these of {EPOCHS * BATCHES} batches: {sorted(set(stops))}")


if __name__ == "__main__":
    from tests.integrations.lightning import (
        signals,  # under this name the ranks can import its functions
    )

    signals.main()
