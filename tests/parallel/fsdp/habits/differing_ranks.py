"""Ranks that do different things."""

import torch
import torch.distributed as dist
from torch import nn

from tests.parallel.fsdp.habits.table import UNUSED, habit
from tests.parallel.fsdp.harness import WIDTH, Layer, Net, batch, step


@habit()
def ranks_choose_between_heads_and_experts(job):
    class Expert(Layer):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

        def forward(self, x, choice):
            return x if choice == 2 else super().forward(self.experts[choice](x))

    class Tasks(Net):
        def __init__(self):
            super().__init__(Expert)
            head = lambda: nn.Sequential(nn.Linear(WIDTH, 3), nn.Tanh(), nn.Linear(3, 2))  # noqa: E731
            self.by_name = nn.ModuleDict({"a": head(), "b": head()})
            self.outputs = nn.ModuleList(nn.Linear(2, size) for size in (3, 4))

        def forward(self, x, choice):
            x = self.first(x)
            for layer in self.layers:
                x = layer(x, choice)
            return self.outputs[choice % 2](self.by_name["ab"[choice % 2]](x))

    model, optimizer = job.wrap(net := Tasks(), ddp_only=UNUSED)
    for number in range(5):  # the ranks differ only once the order has been learnt
        choice = (number + dist.get_rank()) % 3 if number > 1 else 0
        step(optimizer, model(batch(number), choice).square().mean())
    return net


class Dropping(Net):
    def __init__(self):
        super().__init__(depth=3)

    def forward(self, x, skipped):
        x = self.first(x)
        for index, layer in enumerate(self.layers):
            x = x if index in skipped else layer(x)
        return self.last(x)


@habit()
def an_attack_takes_more_passes_on_one_rank(job):
    model, optimizer = job.wrap(net := Net(), **UNUSED)
    for number in range(3):
        x = batch(number).requires_grad_()
        for _ in range((number + dist.get_rank()) % 3):
            x = (x + 0.1 * torch.autograd.grad(net(x).sum(), x)[0]).detach().requires_grad_()
        optimizer.zero_grad()
        step(optimizer, model(x).square().mean())
    return net


@habit()
def ranks_drop_different_layers(job):
    model, optimizer = job.wrap(net := Dropping(), **UNUSED)
    rank = dist.get_rank()
    for number, skipped in enumerate([(), (), (rank,), (0, 1, 2) if rank else (1,), (2,)]):
        with model.no_sync():
            model(batch(9), (2 - rank,) if number == 3 else skipped).square().mean().backward()
        step(optimizer, model(batch(number), skipped).square().mean())
    return net


@habit()
def ranks_drop_different_layers_from_the_first_step(job):
    model, optimizer = job.wrap(net := Dropping(), ddp_only=UNUSED)
    rank = dist.get_rank()
    for number, skipped in enumerate([(rank,), (), (), (2 - rank,)]):
        step(optimizer, model(batch(number), skipped).square().mean())
    return net
