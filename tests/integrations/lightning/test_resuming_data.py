"""A resumed epoch sees the samples that were left, also if the loader or the ranks differ."""

import collections
import contextlib
import random

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

from tests import ranks
from tests.integrations.lightning import resumes
from tests.integrations.lightning.records import Records, train_on, with_warnings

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
        seen[name] = train_on(loader, steps, paths[0], paths[1] if number else None)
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
        seen += train_on(loader, steps, tmp_path / "ckpt", resume, **options)
    numbers = [number for _, batch in seen for number in batch]
    assert len(set(numbers)) == len(numbers) > SAMPLES - (size if drop_last else 1)


class Batches(data.BatchSampler):
    """Nobody can tell how a subclass deals its samples."""


def test_an_epoch_that_cannot_go_on_starts_over_in_full(tmp_path):
    path = tmp_path / "ckpt"

    def numbers(loader, *arguments):
        seen, said = with_warnings(lambda: train_on(loader, *arguments, max_epochs=1))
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
        return train_on(data.DataLoader(range(24), 4, shuffle=True), *arguments)

    unbroken = train(0, -1)
    for steps in (2, 3):
        assert train(0, steps, path) + train(5, -1, None, path) == unbroken


def test_the_order_goes_on_under_another_seed(tmp_path):
    ranks.run(_with_another_seed, 2, tmp_path / "ckpt")


class Counted(data.Dataset):
    def __init__(self):
        self.loads = 0

    def __len__(self):
        return 40

    def __getitem__(self, number):
        self.loads += 1
        return number


def test_batches_with_indices_are_passed_over_without_being_loaded(tmp_path):
    train_on(data.DataLoader(Counted(), 4, shuffle=True), 7, tmp_path / "ckpt")
    train_on(data.DataLoader(dataset := Counted(), 4, shuffle=True), 9, None, tmp_path / "ckpt")
    assert dataset.loads == 8


def _with_other_workers(path):
    resumes.quiet()

    def train(workers, *arguments):
        torch.manual_seed(workers)
        options = {"multiprocessing_context": "fork"} if workers else {}
        loader = data.DataLoader(range(40), 4, True, num_workers=workers, **options)
        return train_on(loader, *arguments)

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
            train_on(loader, -1, None, resume, module, max_epochs=1, callbacks=[saver])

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


def test_a_sampler_that_the_user_moves_on_is_not_moved_twice(tmp_path):
    train_on(data.DataLoader(range(40), 4, sampler=MovedOn(0)), 3, tmp_path / "ckpt")
    loader = data.DataLoader(range(40), 4, sampler=MovedOn(12))
    seen, said = with_warnings(lambda: train_on(loader, -1, None, tmp_path / "ckpt", max_epochs=1))
    assert [number for _, batch in seen for number in batch] == list(range(12, 40))
    assert len(said) == 1


def _unseeded(path):
    train_on(data.DataLoader(Unseeded(), 4, collate_fn=torch.tensor), 3, path)
    loader = data.DataLoader(Unseeded(), 4, collate_fn=torch.tensor)
    return with_warnings(lambda: train_on(loader, -1, None, path))[1]


def test_what_cannot_be_resumed_is_said_once_by_name(tmp_path):
    (said,), others = ranks.run(_unseeded, 2, tmp_path / "ckpt")
    assert said.count("the DataLoader of Unseeded does not give the same batches again") == 1
    assert not others
