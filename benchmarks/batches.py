"""Splits the batches of `benchmarks.tasks` over ranks, so that any number of them trains alike."""

import contextlib
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks import tasks
from examples.tiny_lm import random_windows


def make_task(name: str, seed: int) -> tasks.Task:
    """Without dropout, whose masks would depend on the number of ranks."""
    torch.manual_seed(seed)
    size = tasks.Size()
    task = tasks.language_model(size) if name == "lm" else tasks.fine_tune(size, torch.float32)
    for module in task.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return task


def part(index: int, parts: int) -> contextlib.AbstractContextManager:
    """Inside, a task's losses are those of one of `parts` equal parts of each batch."""

    def windows(text: Tensor, count: int, length: int, seed: int) -> Tensor:
        return random_windows(text, count, length, seed).unflatten(0, (parts, -1))[index]

    return mock.patch.object(tasks, "random_windows", windows)


class BatchLoss(nn.Module):
    """A task as a module, since DDP and `shard` must see each forward pass."""

    def __init__(self, task: tasks.Task) -> None:
        super().__init__()
        self.model, self.batch_loss = task.model, task.batch_loss

    def forward(self, seed: int) -> Tensor:
        return self.batch_loss(seed)
