"""Every checkpoint of a Trainer resumes to the bits of the run that went on."""

import dataclasses

import lightning.pytorch as pl
import pytest
import torch.distributed as dist

from shardq8 import ShardQ8Strategy
from tests import ranks
from tests.integrations.lightning import loaders, resumes
from tests.integrations.lightning.resumes import Job, assert_goes_on, run


def test_drawn_jobs_on_one_device_go_on_to_the_bits_of_the_run_that_went_on(tmp_path):
    ranks.run(resumes.check_drawn, 1, tmp_path, range(len(loaders.KINDS)), 1, timeout=400)


def _at_stages(folder, seeds):
    for stage, seed in seeds.items():
        resumes.check_drawn(folder, [seed], 1, stage=stage)


def test_drawn_jobs_on_two_ranks_do_too(tmp_path):
    ranks.run(_at_stages, 2, tmp_path, {1: 24, 2: 30, 3: 31}, timeout=400)


def _in_many_buckets(folder):
    """A sum of three depends on where in its bucket an element lies."""
    resumes.quiet()
    job = Job(accumulate=2)
    strategy = lambda: ShardQ8Strategy(bucket_cap_mb=0.01)  # noqa: E731
    unbroken = run(job, folder, strategy=strategy())
    dist.barrier()
    for path in sorted(folder.glob("*.ckpt"))[:2]:
        assert_goes_on(run(job, None, path, 1, strategy=strategy()), unbroken)


def test_stage_1_on_three_ranks_keeps_the_order_of_ddps_sums(tmp_path):
    ranks.run(_in_many_buckets, 3, tmp_path)


@pytest.mark.nccl
def test_a_drawn_job_on_two_gpus_does_too(tmp_path):
    ranks.run(_at_stages, 2, tmp_path, {2: 20}, transport="nccl", timeout=400)


def _batches_under_both():
    resumes.quiet()
    for name in loaders.KINDS:
        job = Job(name, val_check_interval=3, reload=int(name == "own generator"))
        ours, theirs = (run(job, strategy=each, max_epochs=2) for each in (None, "auto"))
        assert ours.lightning_module.seen == theirs.lightning_module.seen, name


def test_following_the_loaders_changes_nothing_that_they_give():
    ranks.run(_batches_under_both, 1, timeout=400)


class Stop(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 8


def _cut_short(folder):
    resumes.quiet()
    for name in ("shuffled", "stateful with passes"):
        job = Job(name, policy="epochs", manual=True)  # no scheduler reads the stop's validation
        unbroken = run(job)
        stopped = run(dataclasses.replace(job, max_steps=8), folder / name)
        stopped.save_checkpoint(folder / "after fit.ckpt")
        counter = type(stopped.callbacks[0])()
        run(job, callbacks=[counter, Stop()]).save_checkpoint(folder / "told to stop.ckpt")
        for path in (stopped.checkpoint_callback.best_model_path, *folder.glob("*.ckpt")):
            resumed = run(job, ckpt_path=path, seed=7)
            assert resumed.lightning_module.seen == unbroken.lightning_module.seen[8:]
            resumed.callbacks[0].counts = unbroken.callbacks[0].counts  # one more epoch has ended
            assert_goes_on(resumed, unbroken)


def test_an_epoch_that_was_cut_short_goes_on(tmp_path):
    ranks.run(_cut_short, 1, tmp_path)


def _within_a_step(folder):
    """Validation and the clock save while gradients are waiting, and a resume saves again."""
    resumes.quiet()
    for policy, loader in (("validation", "stateful without length"), ("time", "workers")):
        job = Job(loader, policy=policy, accumulate=3, val_check_interval=2)
        unbroken = run(job, folder / policy, max_epochs=2)
        for number, path in enumerate(sorted((folder / policy).iterdir())[:2]):
            again = folder / f"{policy}-{number}"
            assert_goes_on(run(job, again, path, seed=1, max_epochs=2), unbroken)
            assert_goes_on(run(job, None, min(again.iterdir()), seed=2, max_epochs=2), unbroken)


def test_batches_whose_gradients_were_lost_are_repeated_and_count_once(tmp_path):
    ranks.run(_within_a_step, 1, tmp_path)
