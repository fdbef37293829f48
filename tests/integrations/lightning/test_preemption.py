"""SLURM's requeue signal and SIGTERM stop all ranks at one step, from which they resume exactly."""

import contextlib
import multiprocessing
import os
import pickle
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

import shardq8
from shardq8.integrations.lightning.loaders import workers
from shardq8.integrations.lightning.saving import preemption
from tests import pretend_gpu, ranks
from tests.integrations.lightning import resumes, signals
from tests.integrations.lightning.common import Plain, fit
from tests.integrations.lightning.signals import BATCHES, EPOCHS, REQUEUE, TERM, Job, Setup, run
from tests.models import assert_identical


class At(pl.Callback):
    """Sends a signal from a hook, the first time that it runs after so many batches began."""

    def __init__(self, hook, batches, signum, to=(0, 1)):
        self.batches, self.signum, self.to, self.sent = batches, signum, to, False
        setattr(self, hook, self.send)

    def send(self, trainer, module, *_):
        if len(module.seen) >= self.batches and not self.sent and trainer.global_rank in self.to:
            self.sent = True
            os.kill(os.getpid(), self.signum)
            time.sleep(0.05)  # so that the vote usually begins within this hook


def _enter(folder):
    signals.enter_slurm(folder)
    preemption.POLL_SECONDS = 0.005
    warnings.filterwarnings("error", ".*dataloader is not resumable")


LAST = EPOCHS * BATCHES
# The hook, its batch, the signal, the ranks that get it, and the earliest batch to stop after.
MOMENTS = {
    "in backward": ("on_before_backward", 4, REQUEUE, (1,), 4),
    "during accumulation": ("on_before_backward", 9, TERM, (1,), 10),
    "during validation": ("on_validation_batch_start", 14, REQUEUE, (0, 1), 14),
    "during a save": ("on_save_checkpoint", 14, TERM, (0,), 14),
    "in an epoch's last step": ("on_before_optimizer_step", 16, TERM, (0, 1), 16),
    "in the last step": ("on_before_optimizer_step", LAST, REQUEUE, (0,), LAST),
}


def _at_awkward_moments(folder, names):
    _enter(folder)
    setups = {REQUEUE: Setup(1, "single", 7), TERM: Setup(2, "sharded", 7)}
    unbroken = {each: run(Job(), folder / each.name, setups[each])[0] for each in setups}
    for name in names:
        hook, batch, signum, to, earliest = MOMENTS[name]
        setup, sender = setups[signum], At(hook, batch, signum, to)
        stop = signals.stop_and_resume(Job, folder / name, setup, sender, signum, unbroken[signum])
        assert earliest <= stop < LAST or stop == earliest, name


def test_a_signal_at_an_awkward_moment_leaves_a_checkpoint_that_resumes_exactly(tmp_path):
    ranks.run(_at_awkward_moments, 2, tmp_path, list(MOMENTS)[2:])
    assert (tmp_path / "requeues").read_text() == "requeue 77\n" * 2


@pytest.mark.nccl
def test_gpus_stop_and_resume_too(tmp_path):
    ranks.run(_at_awkward_moments, 2, tmp_path, list(MOMENTS)[:2], transport="nccl")


class Watched(Plain):
    """Watches the device from the end of one batch to the start of the next."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:
            self.watching = contextlib.ExitStack()
            self.between_batches = self.watching.enter_context(pretend_gpu.watch())

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if hasattr(self, "watching"):
            self.watching.close()
        return batch


def _between_batches():
    found = []
    for strategy in ("ddp", shardq8.ShardQ8Strategy(1), shardq8.ShardQ8Strategy(2)):
        fit(module := Watched(), strategy, max_epochs=1, limit_val_batches=0)
        found.append((module.between_batches.waits.total(), module.between_batches.collectives))
    return found


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")
def test_being_ready_to_stop_takes_no_collective_and_no_wait_for_the_device():
    for ddp, *ours in ranks.run(_between_batches, 2, transport="nccl"):
        assert min(ddp) > 0  # Lightning's own check, which shows that we watch the right place
        assert ours == [(0, 0), (0, 0)]


def test_signals_at_random_times(tmp_path):
    assert (
        len(ranks.run(signals.signal_at_random, 2, tmp_path, 2, 1, [Setup(2, "single", 7)])[0]) == 2
    )


class Stream:
    """A stateful loader, whose state differs from rank to rank and lasts from epoch to epoch."""

    def __init__(self, rank):
        self.generator, self.taken = torch.Generator().manual_seed(rank), 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        while True:
            yield torch.rand(2, 64, generator=self.generator)

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class Streamed(Job):
    def train_dataloader(self):
        return Stream(self.global_rank)


class WithWorkers(Job):
    def train_dataloader(self):
        samples = super().train_dataloader().dataset
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        return DataLoader(samples, batch_size=2, **options)


class TwoLoaders(Job):
    def train_dataloader(self):
        whole = super().train_dataloader()
        return [whole, DataLoader(whole.dataset[:12], batch_size=2)]

    def val_dataloader(self):
        return super().train_dataloader()

    def training_step(self, batch):
        return super().training_step(sum(batch))


class Pickled(Job):
    def on_train_batch_end(self, *_):
        pickle.loads(pickle.dumps(self.trainer))  # as for a worker, if the collate_fn holds it


class Manual(Job):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return self.adamw(self.parameters())


KINDS = {
    "a stateful loader": (Streamed, {}, (4, 8)),
    "workers": (WithWorkers, {}, (12,)),
    "two loaders": (TwoLoaders, {}, (14,)),
    "manual accumulation": (Manual, {"accumulate_grad_batches": 1}, (9,)),
    "pickled": (Pickled, {}, (3,)),
    "max_steps": (Job, {"max_epochs": -1, "max_steps": 10}, (8, 12, 20)),
    "reloaded loaders": (Job, {"reload_dataloaders_every_n_epochs": 1}, (8,)),
}


def _kinds_of_job(folder, names):
    _enter(folder)
    setup = Setup(save_every=100)
    for name in names:
        make, options, batches = KINDS[name]
        unbroken, _ = run(make(), folder / name, setup, **options)
        for batch in batches:
            sender, place = At("on_before_backward", batch, TERM), folder / name / str(batch)
            signals.stop_and_resume(make, place, setup, sender, TERM, unbroken, **options)


def test_other_kinds_of_job_resume_exactly(tmp_path):
    ranks.run(_kinds_of_job, 1, tmp_path, list(KINDS))


def _on_fewer_ranks(path):
    _enter(path.parent)
    job, _ = run(Streamed(), path.parent, Setup(save_every=100), ckpt_path=path)
    return job.lightning_module.seen


def test_each_rank_gets_its_own_loaders_state_and_fewer_ranks_resume_too(tmp_path):
    ranks.run(_kinds_of_job, 2, tmp_path, ["a stateful loader"])
    (path,) = tmp_path.glob("a stateful loader/4/epoch*")
    taken = 2 * torch.load(path)["global_step"]
    (seen,) = ranks.run(_on_fewer_ranks, 1, path)
    assert seen == [divmod(batch, BATCHES) for batch in range(taken, LAST)]


class ToTheWholeJob(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 2):
            self.workers = multiprocessing.active_children()
            for pid in (os.getpid(), *(each.pid for each in self.workers)):
                os.kill(pid, TERM)
            time.sleep(0.3)  # for torch to notice a worker that has died


def _sigterm_under_default_settings(folder):
    def train(sender=None, resume=None):
        saver = pl.callbacks.ModelCheckpoint(folder)
        job = resumes.Job("persistent workers", accumulate=2, validation_workers=True)
        return resumes.run(job, None, resume, callbacks=[*filter(None, [sender]), saver])

    resumes.quiet()
    with pytest.raises(SIGTERMException):
        train(sender := ToTheWholeJob())
    assert [each.exitcode for each in sender.workers] == [0] * 3
    resumed, unbroken = (train(resume=each).lightning_module for each in ("last", None))
    assert resumed.seen == unbroken.seen[7 + 4 :]
    assert_identical(resumed.state_dict(), unbroken.state_dict())


def test_sigterm_spares_the_workers_and_saves_under_a_plain_model_checkpoint(tmp_path):
    ranks.run(_sigterm_under_default_settings, 1, tmp_path)


def _ending_workers():
    shield, exit_codes = workers.SigtermShield(), []
    shield.cover(loader := DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
    for release in (lambda batches: batches._workers_done_event.set(), lambda _: shield.close()):
        next(batches := iter(loader))
        release(batches)
        batches._workers[0].terminate()
        batches._workers[0].join(30)
        exit_codes.append(batches._workers[0].exitcode)
    return exit_codes, loader.worker_init_fn


def test_torch_and_python_can_still_end_a_worker_that_lingers():
    assert ranks.run(_ending_workers, 1) == [([0, 0], None)]


def _when_scontrol_refuses(folder):
    _enter(folder)
    setup = Setup(save_every=100)
    unbroken, _ = run(Job(), folder / "unbroken", setup)
    first, second = At("on_before_backward", 3, REQUEUE), At("on_after_backward", 13, REQUEUE, (1,))
    during_the_save = At("on_save_checkpoint", 0, REQUEUE)
    job, was_stopped = run(Job(), folder / "run", setup, first, second, during_the_save)
    assert not was_stopped
    assert_identical(signals.outcome(job), signals.outcome(unbroken))
    assert not any(thread.name == "shardq8-stop-vote" for thread in threading.enumerate())

    job.callbacks.insert(0, At("on_validation_batch_start", 0, REQUEUE, (1,)))
    job.validate(job.lightning_module, verbose=False)


def test_training_goes_on_if_scontrol_refuses_and_later_signals_count(tmp_path):
    (tmp_path / "refuses").touch()
    ranks.run(_when_scontrol_refuses, 2, tmp_path)
    assert len(list((tmp_path / "run").glob("hpc_ckpt_*"))) == 3
    assert (tmp_path / "requeues").read_text() == "requeue 77\n" * 3


def _host(store, size, lead, called, progress, rank):
    """Like a GPU's host, it runs ahead of the slowest rank, but by at most `lead` steps."""
    vote = preemption.StopVote(store, size, lambda: progress[rank] >= called)
    deadline = time.monotonic() + 30
    try:
        while not vote.stops_here():
            progress[rank] += 1
            while progress[rank] > min(progress) + lead:
                assert time.monotonic() < deadline, progress
                time.sleep(0.001)
    finally:
        vote.close()


@pytest.mark.parametrize("seed", range(8))
def test_hosts_that_run_ahead_stop_at_one_boundary(seed, monkeypatch):
    monkeypatch.setattr(preemption, "POLL_SECONDS", 0.002)
    chance, store = random.Random(seed), dist.HashStore()
    size = chance.choice([2, 3, 16])
    calls = [chance.randrange(20), *(chance.choice([5, float("inf")]) for _ in range(size - 1))]
    progress = [0] * size
    with ThreadPoolExecutor(size) as pool:
        hosts = [
            pool.submit(_host, store, size, chance.randrange(6), calls[rank], progress, rank)
            for rank in range(size)
        ]
    assert [host.exception() for host in hosts] == [None] * size
    assert len(set(progress)) == 1


def test_a_rank_that_never_votes_is_an_error_and_not_a_hang():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=0.2))
    with pytest.raises(RuntimeError, match="could not agree") as caught:
        _host(store, 2, 0, 0, [0], 0)
    assert "Only 1 of 2" in str(caught.value.__cause__)
