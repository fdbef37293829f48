"""Every checkpoint of a Trainer resumes where the data stopped."""

import collections
import contextlib
import dataclasses
import random
import re
import warnings
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils import data

from shardq8 import ShardQ8Strategy
from tests import ranks
from tests.integrations.lightning import loaders, resumes
from tests.integrations.lightning.common import Plain, fit, trainer
from tests.integrations.lightning.resumes import Job, assert_goes_on, run
from tests.models import assert_identical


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


def test_the_hooks_of_an_epoch_that_was_cut_short_come_in_pairs(tmp_path):
    _train(data.DataLoader(range(16), 4), 2, tmp_path / "ckpt", module=(module := Records()))
    module.on_train_epoch_start = lambda: module.seen.append("start")
    module.on_train_epoch_end = lambda: module.seen.append("end")
    _train(data.DataLoader(range(16), 4), 5, None, tmp_path / "ckpt", module)
    events = [each if isinstance(each, str) else each[1][0] for each in module.seen]
    assert events == [0, 4, "start", 8, 12, "end", "start", 0, "end"]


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


class Records(Plain):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, numbers):
        self.seen.append((self.current_epoch, numbers.view(-1).tolist()))
        return super().training_step(numbers.view(-1, 1).expand(-1, 64) / 100)


def _train(loader, steps, save_to=None, resume=None, module=None, **options):
    module, size = module or Records(), dist.get_world_size() if dist.is_initialized() else 1
    options = {"max_epochs": 2, "use_distributed_sampler": True} | options
    fitted = trainer(ShardQ8Strategy(), size, max_steps=steps, **options)
    fitted.fit(module, loader, ckpt_path=resume)
    if save_to:
        fitted.save_checkpoint(save_to)
    return module.seen


SAMPLES = 101
WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}
ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "workers": lambda: {"shuffle": True} | WORKERS,
    "persistent workers": lambda: {"shuffle": True, "persistent_workers": True} | WORKERS,
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(SAMPLES))},
}


def _one_stretch(folder, number, batch_size, steps):
    resumes.quiet()
    seen = {}
    for name, options in ORDERS.items():
        torch.manual_seed(number)
        loader = data.DataLoader(range(SAMPLES), batch_size, **options())
        paths = [folder / f"{name}-{each}" for each in (number, number - 1)]
        seen[name] = _train(loader, steps, paths[0], paths[1] if number else None)
    return seen


@pytest.mark.parametrize("sizes", [(2, 3, 3, 1), (1, 2, 2, 3)])
def test_on_other_numbers_of_ranks_an_epoch_sees_every_sample_once(sizes, tmp_path):
    seen = collections.defaultdict(collections.Counter)
    for number, stretch in enumerate(zip(sizes, (4, 3, 3, 5), (3, 5, 8, -1), strict=True)):
        for own in ranks.run(_one_stretch, stretch[0], tmp_path, number, *stretch[1:]):
            for name, batches in own.items():
                for epoch, numbers in batches:
                    seen[name, epoch].update(numbers)
    assert len(seen) == 2 * len(ORDERS)
    for key, counts in seen.items():
        assert set(counts) == set(range(SAMPLES)), key
        assert counts.total() - SAMPLES < sizes[-1], key


@pytest.mark.parametrize("seed", range(6))
def test_another_batch_size_covers_the_epoch_too(seed, tmp_path):
    chance, seen, steps = random.Random(seed), [], 0
    drop_last, accumulate = chance.random() < 0.5, chance.choice([1, 2])
    for stop in (False, False, True):
        size, resume = chance.choice([2, 3, 7]), tmp_path / "ckpt" if steps else None
        steps = -1 if stop else steps + chance.randint(1, 3)
        loader = data.DataLoader(range(SAMPLES), size, shuffle=True, drop_last=drop_last)
        options = {"max_epochs": 1, "accumulate_grad_batches": accumulate}
        seen += _train(loader, steps, tmp_path / "ckpt", resume, **options)
    numbers = [number for _, batch in seen for number in batch]
    assert len(set(numbers)) == len(numbers) > SAMPLES - (size if drop_last else 1)


class Batches(data.BatchSampler):
    """Nobody can tell how a subclass deals its samples."""


def test_an_epoch_that_cannot_go_on_starts_over_in_full(tmp_path):
    path = tmp_path / "ckpt"

    def numbers(loader, *arguments):
        seen, said = _said(lambda: _train(loader, *arguments, max_epochs=1))
        return sorted(number for _, batch in seen for number in batch), said

    def with_batches(size):
        return data.DataLoader(range(40), batch_sampler=Batches(range(40), size, False))

    def weighted(weights):
        return data.DataLoader(range(40), 4, sampler=data.WeightedRandomSampler(weights, 40, False))

    for before, after in (
        (with_batches(4), with_batches(5)),
        (weighted([1.0] * 40), weighted([2.0**each for each in range(40)])),
        (data.DataLoader(range(30), 4), data.DataLoader(range(40), 5)),
    ):
        numbers(before, 3, path)
        seen, (said,) = numbers(after, -1, None, path)
        assert seen == list(range(40))
        assert "the epoch starts over" in said


def _with_another_seed(path):
    resumes.quiet()

    def train(seed, *arguments):
        pl.seed_everything(seed)
        return _train(data.DataLoader(range(24), 4, shuffle=True), *arguments)

    unbroken = train(0, -1)
    for steps in (2, 3):
        assert train(0, steps, path) + train(5, -1, None, path) == unbroken


def test_the_order_goes_on_under_another_seed(tmp_path):
    ranks.run(_with_another_seed, 2, tmp_path / "ckpt")


class Normed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4))

    def training_step(self, numbers):
        return self.net(numbers.view(-1, 1).float()).exp().mean()

    def on_train_epoch_end(self):
        self.zero_grad()  # or Lightning steps with these again in the batch norm's epoch

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class SavesEachBatch(pl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *arguments):
        trainer.save_checkpoint(self.folder / f"{trainer.current_epoch}-{arguments[-1]}")


def test_stochastic_weight_averaging_goes_on_within_each_of_its_epochs(tmp_path):
    def train(resume, *callbacks):
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, 2, 3)
        fitted = trainer(ShardQ8Strategy(), 1, max_epochs=4, callbacks=[averaging, *callbacks])
        fitted.fit(module := Normed(), data.DataLoader(range(12), 4), ckpt_path=resume)
        return module.state_dict()

    unbroken = train(None, SavesEachBatch(tmp_path))
    for name in ("0-1", "1-0", "1-2", "2-1", "4-1"):  # epoch 4 only measures the batch norm
        assert_identical(train(tmp_path / name), unbroken)


class Counted(data.Dataset):
    def __init__(self):
        self.loads = 0

    def __len__(self):
        return 40

    def __getitem__(self, number):
        self.loads += 1
        return number


def test_batches_with_indices_are_passed_over_without_being_loaded(tmp_path):
    _train(data.DataLoader(Counted(), 4, shuffle=True), 7, tmp_path / "ckpt")
    _train(data.DataLoader(dataset := Counted(), 4, shuffle=True), 9, None, tmp_path / "ckpt")
    assert dataset.loads == 8


def _with_other_workers(path):
    resumes.quiet()

    def train(workers, *arguments):
        torch.manual_seed(workers)
        options = {"multiprocessing_context": "fork"} if workers else {}
        loader = data.DataLoader(range(40), 4, True, num_workers=workers, **options)
        return _train(loader, *arguments)

    assert train(2, 3, path) + train(3, 7, path, path) + train(0, -1, None, path) == train(2, -1)


def test_the_number_of_workers_can_change(tmp_path):
    ranks.run(_with_other_workers, 1, tmp_path / "ckpt")


class Breaks(data.IterableDataset):
    def __init__(self, at=None):
        self.at = at

    def __iter__(self):
        for number in range(40):
            if number == self.at:
                raise OSError("the disk is gone")
            yield number


def test_saves_on_exceptions_keep_the_place_also_while_the_run_is_getting_back_to_it(tmp_path):
    def train(at, resume):
        saver = ModelCheckpoint(tmp_path, save_last=True, save_on_exception=True)
        with pytest.raises(OSError, match="gone") if at else contextlib.nullcontext():
            loader = data.DataLoader(Breaks(at), 4)
            _train(loader, -1, None, resume, module, max_epochs=1, callbacks=[saver])

    module = Records()
    for at, resume in ((22, None), (6, "last"), (None, "last")):
        train(at, resume)
    assert [number for _, batch in module.seen for number in batch] == list(range(40))


class MovedOn(data.Sampler):
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(range(self.start, 40))


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return (random.SystemRandom().random() for _ in range(40))


def _said(train):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = train()
    texts = [str(each.message) for each in caught]
    return seen, [text for text in texts if re.search("cannot go on|not resumable", text)]


def test_a_sampler_that_the_user_moves_on_is_not_moved_twice(tmp_path):
    _train(data.DataLoader(range(40), 4, sampler=MovedOn(0)), 3, tmp_path / "ckpt")
    loader = data.DataLoader(range(40), 4, sampler=MovedOn(12))
    seen, said = _said(lambda: _train(loader, -1, None, tmp_path / "ckpt", max_epochs=1))
    assert [number for _, batch in seen for number in batch] == list(range(12, 40))
    assert len(said) == 1


def _unseeded(path):
    _train(data.DataLoader(Unseeded(), 4, collate_fn=torch.tensor), 3, path)
    loader = data.DataLoader(Unseeded(), 4, collate_fn=torch.tensor)
    return _said(lambda: _train(loader, -1, None, path))[1]


def test_what_cannot_be_resumed_is_said_once_by_name(tmp_path):
    (said,), others = ranks.run(_unseeded, 2, tmp_path / "ckpt")
    assert said.count("the DataLoader of Unseeded does not give the same batches again") == 1
    assert not others


class Hooked(Records):
    """It keeps a moving average in the last hook of a batch, and a list for the epoch's end."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))
        self.losses = []

    def on_train_batch_end(self, outputs, *_):
        self.average.lerp_(outputs["loss"], 0.5)
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        self.mean = torch.stack(self.losses).mean()


def test_the_modules_own_hooks_and_a_schedule_of_accumulation_carry_on(tmp_path):
    def train(module, resume=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        callbacks = [GradientAccumulationScheduler({0: 2})] + ([] if resume else [saver])
        _train(data.DataLoader(range(16), 4), -1, None, resume, module, callbacks=callbacks)
        return module.state_dict()

    unbroken = train(Hooked())
    assert_identical(train(Hooked(), tmp_path / "step=1.ckpt"), unbroken)
    with pytest.warns(UserWarning, match="Hooked.on_train_epoch_end failed.*non-empty"):
        assert_identical(train(Hooked(), tmp_path / "step=2.ckpt"), unbroken)


def test_a_hook_that_resets_the_loops_starts_the_data_afresh(tmp_path):
    _train(data.DataLoader(range(16), 4), 6, tmp_path / "ckpt")
    fresh = {"fit_loop": trainer("auto", 1).fit_loop.state_dict()}
    for change in (lambda saved: saved.pop("loops"), lambda saved: saved.update(loops=fresh)):
        module = Records()
        module.on_load_checkpoint = change
        seen = _train(data.DataLoader(range(16), 4), 1, None, tmp_path / "ckpt", module)
        assert seen == [(0, [0, 1, 2, 3])]


def test_a_finder_of_the_learning_rate_runs_the_loop_within_the_loop(tmp_path):
    class Finder(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def train(strategy):
        module = Records()
        module.lr, finder = 0.1, Finder(num_training_steps=3, update_attr=False)
        fitted = trainer(strategy, 1, callbacks=[finder], default_root_dir=tmp_path)
        fitted.fit(module, data.DataLoader(range(16), 4))
        return module.seen

    assert train(ShardQ8Strategy()) == train("auto")


FROZEN = Path(__file__).with_name("frozen")


class Small(pl.LightningModule):
    """The first release saved it on two ranks, on a SIGTERM after five batches."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(2)), []

    def train_dataloader(self):
        return [data.DataLoader(range(56), 4, shuffle=True), loaders.Endless()]

    def training_step(self, batch):
        self.seen.append(
            (*(each.tolist() for each in batch), random.random(), torch.rand(()).item())
        )
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _small(resume):
    resumes.quiet()
    for seed_with in (torch.manual_seed, random.seed):
        seed_with(dist.get_rank() + (5 if resume else 0))
    return _train(None, -1, None, resume, Small())


def _with_and_without_a_stop():
    assert _small(FROZEN / "signal-v1.ckpt") == _small(None)[5:]


def test_a_signal_checkpoint_of_the_first_release_resumes_exactly():
    ranks.run(_with_and_without_a_stop, 2)


def test_a_checkpoint_without_a_bookmark_resumes_as_under_lightnings_own_strategy(tmp_path):
    def train(strategy, steps, resume=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3)
        fitted = trainer(strategy, 1, max_steps=steps, callbacks=[saver] * (resume is None))
        fitted.fit(module := Records(), data.DataLoader(range(20), 4), ckpt_path=resume)
        return module.seen

    train("auto", 3)
    path = tmp_path / "step=3.ckpt"
    with pytest.warns(UserWarning, match="not resumable"):
        assert train(ShardQ8Strategy(), 8, path) == train("auto", 8, path)


@pytest.mark.parametrize(
    ("name", "feature"),
    [("_load_combined_loader_states", "resuming where"), ("_broadcast_sigterm_tensor", "stopping")],
)
def test_a_rename_in_lightning_costs_one_feature_and_names_the_version(name, feature):
    loops = pl.loops._FitLoop if "loader" in name else pl.loops._TrainingEpochLoop
    method = getattr(loops, name)

    def renamed(function):
        code = function.__code__
        names = tuple("_renamed" if each == name else each for each in code.co_names)
        return type(function)(code.replace(co_names=names), function.__globals__)

    caller = "setup_data" if "loader" in name else "advance"
    with (
        mock.patch.multiple(loops, create=True, _renamed=method),
        mock.patch.object(loops, caller, renamed(getattr(loops, caller))),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.delattr(loops, name)
        with pytest.warns(UserWarning, match=f"For {feature}.*'{name}'.*{pl.__version__}") as said:
            assert fit(Plain(), ShardQ8Strategy(), 1).global_step == 8
    assert sum("private name" in str(each.message) for each in said) == 1
