"""Scripts that write to their weights."""

import copy

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests import ranks
from tests.parallel.fsdp.habits.table import autocast, habit
from tests.parallel.fsdp.harness import WIDTH, Layer, Net, batch, step, train


class Distilled(nn.Module):
    def __init__(self, follow):
        super().__init__()
        self.student, self.teacher, self.follow = Net(), Net().requires_grad_(False), follow

    def forward(self, x):
        with torch.no_grad():
            for ours, theirs in zip(
                self.teacher.parameters(), self.student.parameters(), strict=True
            ):
                self.follow(ours, theirs)
            target = self.teacher(x.flip(1))
        return (self.student(x) - target).float()


def _assigned(ours, theirs):
    ours.data = ours.data * 0.999 + theirs.data * 0.001


@habit()
def moco_assigns_its_teacher_in_forward(job):
    train(*job.wrap(net := Distilled(_assigned)))
    return net


@habit()
def byol_moves_its_teacher_in_place(job):
    train(*job.wrap(net := Distilled(lambda ours, theirs: ours.mul_(0.9).add_(theirs, alpha=0.1))))
    return net


@habit()
def a_slow_teacher_moves_under_autocast(job):
    """A thousandth is less than bf16 can hold."""
    model, optimizer = job.wrap(net := Distilled(_assigned))
    for number in range(2):
        with autocast():
            loss = model(batch(number)).square().mean()
        step(optimizer, loss * 0)
    return net.teacher


class Clip(Net):
    def __init__(self):
        super().__init__()
        self.logit_scale = nn.Parameter(torch.tensor(0.5))
        self.frozen_scale = nn.Parameter(torch.tensor(2.0), requires_grad=False)
        self.layers[0].gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        self.logit_scale.data.clamp_(0.45, 1)
        return super().forward(x) * self.logit_scale.exp() * self.frozen_scale * self.layers[0].gain


@habit()
def clip_clamps_its_scalar(job):
    model, optimizer = job.wrap(net := Clip())
    for number in range(3):
        model(batch(number)).square().mean().backward()
        norm = clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return net, norm, net.logit_scale.item()


@habit()
def an_empty_parameter_is_used(job):
    class Prompted(Layer):
        def __init__(self):
            super().__init__()
            self.prompt = nn.Parameter(torch.zeros(0, WIDTH))

        def forward(self, x):
            return super().forward(torch.cat([self.prompt, x]))

    train(*job.wrap(net := Net(Prompted)))
    return net


class Constrained(Layer):
    def forward(self, x):
        self.linear.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            self.linear.weight[-1] = 0.125
            self.linear.bias[:2].zero_()
        self.norm.weight.data = self.norm.weight.data / self.norm.weight.data.mean()
        return super().forward(x)


@habit()
def a_block_constrains_its_weights(job):
    train(*job.wrap(net := Net(Constrained)))
    return net


@habit()
def a_block_constrains_its_weights_under_autocast(job):
    model, optimizer = job.wrap(net := Net(Constrained))
    for number in range(2):
        with autocast():
            loss = model(batch(number)).float().square().mean()
        step(optimizer, loss * 0)
    return net


@habit()
def weights_are_written_between_steps(job):
    model, optimizer = job.wrap(net := Net())
    weight, bias = net.layers[0].linear.weight, net.first.bias
    flat, column = weight.data.view(-1), torch.arange(WIDTH, device=ranks.device())
    for number in range(3):
        train(model, optimizer, 1, number)
        with torch.no_grad():
            weight[5] = 1.0
            weight[:, 1] *= 0.5
            weight.data[column[:2], column[:2]] = 0.25
            weight.t()[2].add_(column / 100)
            weight.mul_(column > 0).clamp_(max=0.75)
            bias.masked_fill_(bias < 0, 0).div_(bias.norm())
            nn.init.orthogonal_(net.last.weight)
            nn.init.normal_(net.last.bias, std=0.1)
        flat[number] += flat[-1]
    return net


@habit()
def an_average_is_swapped_in_by_assigning_data(job):
    model, optimizer = job.wrap(net := Net())
    shadow = {name: p.data.clone() for name, p in net.named_parameters()}
    for number in range(3):
        train(model, optimizer, 1, number)
        backup = {}
        for name, param in net.named_parameters():
            shadow[name] = 0.5 * shadow[name] + 0.5 * param.data
            backup[name], param.data = param.data, shadow[name]
        with torch.no_grad():
            output = net(batch(9))
        for name, param in net.named_parameters():
            param.data = backup[name]
    return net, shadow, output


@habit()
def a_plain_teacher_takes_the_students_data(job):
    teacher = copy.deepcopy(net := Net().to(ranks.device())).requires_grad_(False)
    model, optimizer = job.wrap(net)
    for number in range(2):
        train(model, optimizer, 1, number)
        for ours, theirs in zip(teacher.parameters(), net.parameters(), strict=True):
            ours.data = 0.5 * ours.data + 0.5 * theirs.data if number else theirs.data.clone()
    plain = torch.zeros(WIDTH, device=ranks.device())
    plain.data = net.first.bias.data * 2
    return teacher(batch(9)), plain


@habit()
def assigned_data_stays_an_alias(job):
    model, optimizer = job.wrap(net := Net())
    net.first.weight.data = start = net.first.weight.data.clone()
    train(model, optimizer, 2)
    return net, start


@habit()
def an_embedding_has_max_norm(job):
    """The ranks look up the same rows, or DDP's replicas would differ."""
    net = nn.Sequential(nn.Embedding(9, WIDTH, max_norm=1.0), Layer(), Layer())
    model, optimizer = job.wrap(net)
    for number in range(3):
        tokens = torch.tensor([number, 8, 4, 4], device=ranks.device())
        step(optimizer, (model(tokens) - batch(number)).square().mean())
    return net


@habit()
def a_state_dict_is_loaded_after_wrapping(job):
    model, optimizer = job.wrap(net := Net())
    kept = copy.deepcopy(net.state_dict())
    train(model, optimizer, 1)
    net.load_state_dict(kept)
    net.first.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict())
    train(model, optimizer, 2)
    return net
