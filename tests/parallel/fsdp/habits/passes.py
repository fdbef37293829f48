"""Unused weights, failed passes and accumulation."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests import ranks
from tests.parallel.fsdp.habits.table import UNUSED, habit
from tests.parallel.fsdp.habits.writes import Clip
from tests.parallel.fsdp.harness import WIDTH, Net, batch, step, train


@habit()
def unused_weights_are_not_stepped(job):
    class Sometimes(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher, self.extra = Net(), Net(), nn.Linear(WIDTH, WIDTH)
            self.student.layers[0].spare = nn.Parameter(torch.ones(3))
            self.spare_scalar = nn.Parameter(torch.ones(()))

        def forward(self, x, extra):
            with torch.no_grad():
                target = self.teacher(x)
            return self.student(self.extra(x) if extra else x) - target

    model, optimizer = job.wrap(net := Sometimes(), ddp_only=UNUSED)
    for number, extra in enumerate([True, False, False, dist.get_rank() == 1, False]):
        step(optimizer, model(batch(number), extra).square().mean())
    return net


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError


@habit()
def a_batch_is_skipped_after_running_out_of_memory(job):
    """DDP cannot go on after a failed backward pass, so it runs without the failures."""
    model, optimizer = job.wrap(net := Net(depth=3))
    in_backward = lambda *args: args[2].register_hook(_run_out_of_memory) and None  # noqa: E731
    for number, hook in enumerate([None, in_backward, _run_out_of_memory, in_backward]):
        if hook and job.stage > 1:
            failing = net.layers[1].linear.register_forward_hook(hook)
            with failing, contextlib.suppress(torch.OutOfMemoryError):
                model(batch(9) * torch.nan).sum().backward()
                raise AssertionError
            optimizer.zero_grad(set_to_none=number < 3)
        train(model, optimizer, 1, number)
    return net


@habit()
def zero_grad_drops_what_no_sync_gathered(job):
    model, optimizer = job.wrap(net := Clip())
    clears = [optimizer.zero_grad, model.zero_grad, lambda: optimizer.zero_grad(set_to_none=False)]
    for number, clear in enumerate(clears):
        with model.no_sync():
            model(batch(9) * 50).sum().backward()
        clear()
        with model.no_sync():
            model(batch(5 + number)).square().mean().backward()
        train(model, optimizer, 1, number)
    return net


@habit()
def loss_scaling_skips_on_all_ranks(job):
    model, optimizer = job.wrap(net := Net())
    scaler = torch.amp.GradScaler(ranks.device().type, init_scale=8.0)
    for number in range(3):
        overflows = number == 1 and dist.get_rank() == 1
        loss = model(batch(number)).square().mean()
        loss = loss + net.last.bias[-1] * (torch.inf if overflows else 0)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return net, scaler.get_scale()
