"""Training data of many kinds. Each sample is a pair: its number, and noise that it drew."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

SAMPLES = 26


def _rank():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Numbers(data.Dataset):
    """Its noise comes from every global generator, and from one of its own."""

    def __init__(self, count=None, noisy=True):
        self.count, self.noisy = count or SAMPLES * _rank()[1], noisy
        self.transforms = [np.random.default_rng(_rank()[0])]

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        if not self.noisy:
            return torch.tensor([number, 0.0])
        noise = torch.rand(()).item() + random.random() + np.random.random()
        return torch.tensor([number, noise + self.transforms[0].random()], dtype=torch.float32)


class Stream(data.IterableDataset):
    def __init__(self):
        self.numbers = Numbers(SAMPLES)

    def __iter__(self):
        worker = data.get_worker_info()
        own = list(range(worker.id, SAMPLES, worker.num_workers) if worker else range(SAMPLES))
        random.shuffle(own)
        yield from map(self.numbers.__getitem__, own)


class CountingSampler(data.Sampler):
    def __init__(self, count):
        self.count, self.epoch, self.shuffler = count, 0, random.Random(5)

    def __len__(self):
        return self.count

    def __iter__(self):
        self.epoch += 1
        order = np.random.default_rng(self.epoch).permutation(self.count).tolist()
        self.shuffler.shuffle(order)
        yield from order


class Doubling(data.DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2


class Endless:
    """A stateful loader that is one stream for all epochs, and another on each rank."""

    def __init__(self):
        self.position, self.loaded = 1000 * _rank()[0], 0

    def __len__(self):
        return 7

    def __iter__(self):
        while True:
            self.position, self.loaded = self.position + 4, self.loaded + 1
            yield torch.tensor([[number, 0.0] for number in range(self.position)[-4:]])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Shards:
    """A stateful loader with no length, which counts an epoch when a pass runs out."""

    def __init__(self):
        self.state = {"epoch": 0, "done": 0}

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.state["epoch"] + 100 * _rank()[0])
        for batch in torch.rand(7, 4, 2, generator=generator)[self.state["done"] :]:
            self.state["done"] += 1
            yield batch
        self.state.update(epoch=self.state["epoch"] + 1, done=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Restarting(Shards):
    """As torchdata's does, it starts a new pass unless it has just been given a state."""

    was_loaded = False

    def __len__(self):
        return 7

    def __iter__(self):
        if not self.was_loaded:
            self.state.update(epoch=self.state["epoch"] + 1, done=0)
        self.was_loaded = False
        yield from super().__iter__()

    def load_state_dict(self, state):
        self.state, self.was_loaded = state, True


def _loader(dataset=None, kind=data.DataLoader, **options):
    if options.get("num_workers"):
        options["multiprocessing_context"] = "fork"
    return kind(Numbers() if dataset is None else dataset, **{"batch_size": 4} | options)


def _with_sampler(make):
    dataset = Numbers()
    return _loader(dataset, sampler=make(len(dataset)))


def _combined(package, mode):
    short = _loader(Numbers(9 * _rank()[1]), shuffle=True)
    return package.utilities.CombinedLoader([_loader(shuffle=True), short, Endless()], mode)


_PERSISTENT = {"num_workers": 2, "persistent_workers": True}
KINDS = {
    "in order": lambda _: _loader(),
    "shuffled": lambda _: _loader(shuffle=True, drop_last=True),
    "own generator": lambda _: _loader(shuffle=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda _: _with_sampler(lambda n: data.WeightedRandomSampler([1.0] * n, n)),
    "own sampler": lambda _: _with_sampler(CountingSampler),
    "subclass": lambda _: _loader(kind=Doubling, shuffle=True),
    "workers": lambda _: _loader(shuffle=True, num_workers=2),
    "persistent workers": lambda _: _loader(shuffle=True, **_PERSISTENT),
    "stream": lambda _: _loader(Stream()),
    "stream with workers": lambda _: _loader(Stream(), num_workers=2),
    "stream with persistent workers": lambda _: _loader(Stream(), **_PERSISTENT),
    "stateful": lambda _: Endless(),
    "stateful with passes": lambda _: Restarting(),
    "stateful without length": lambda _: Shards(),
    "cycled": lambda package: _combined(package, "max_size_cycle"),
    "cut to the shortest": lambda package: _combined(package, "min_size"),
    "cycled without length": lambda _: [Shards(), _loader(Numbers(9 * _rank()[1]), shuffle=True)],
}
