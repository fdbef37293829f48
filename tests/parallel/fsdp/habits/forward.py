"""Forward passes of every shape."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import ranks
from tests.parallel.fsdp.habits.table import UNUSED, autocast, habit
from tests.parallel.fsdp.harness import WIDTH, Layer, Net, batch, step, train


@habit()
def outputs_are_objects_or_changed_in_place(job):
    class Policy(Layer):
        def forward(self, x):
            x = x.mean if isinstance(x, torch.distributions.Normal) else x
            return torch.distributions.Normal(super().forward(x), self.norm.weight.exp())

    model, optimizer = job.wrap(policy := nn.Sequential(Policy(), Policy()))
    for number in range(3):
        step(optimizer, -model(batch(number)).log_prob(batch(9)).mean())
    parts = [each for _ in range(3) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True))]
    model, optimizer = job.wrap(net := nn.Sequential(*parts[:-1]))
    for number in range(3):
        logits = model(batch(number).view(2, 2, WIDTH))
        logits /= 2
        step(optimizer, logits.square().mean())
    return policy, net


@habit()
def a_router_keeps_its_loss_in_an_attribute(job):
    class Routed(Layer):
        def forward(self, x):
            output = super().forward(x)
            self.extra_loss = self.linear(output).square().mean()
            return output

    model, optimizer = job.wrap(net := Net(Routed))
    for number in range(3):
        loss = model(batch(number)).square().mean()
        step(optimizer, loss + sum(layer.extra_loss for layer in net.layers))
    return net


@habit(stages=(2, 3))
def the_loss_comes_from_a_hook_inside_a_block(job):
    class Features(Net):
        def forward(self, x):
            seen = []
            with self.layers[1].linear.register_forward_hook(lambda *args: seen.append(args[2])):
                super().forward(x)
            return seen[0]

    train(*job.wrap(net := Features(), ddp_only=UNUSED))
    return net


@habit()
def a_block_returns_or_keeps_its_own_weight(job):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.kept = nn.Parameter(torch.randn(5, WIDTH)), []

        def forward(self):
            self.kept = self.kept or [self.rows]
            return self.rows[:4], self.rows

    class Tables(nn.ModuleList):
        def forward(self, x):
            for table in self:
                some, every = table()
                x = x * some + every.sum(0) * table.kept[0][4]
            return x

    train(*job.wrap(net := Tables([Table(), Table()])))
    return net


@habit()
def torchs_recurrent_and_attention_layers_are_blocks(job):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent = nn.ModuleList(nn.GRU(WIDTH, WIDTH) for _ in range(2))
            self.attention = nn.ModuleList(nn.MultiheadAttention(WIDTH, 1) for _ in range(2))

        def forward(self, x):
            for recurrent, attention in zip(self.recurrent, self.attention, strict=True):
                x = attention(x, x, x)[0] + (recurrent(x)[0] if x.is_cpu else 0)
            return x

    train(*job.wrap(net := Stack(), ddp_only=UNUSED))
    return net


@habit()
def submodules_are_called_between_steps(job):
    model, optimizer = job.wrap(net := Net())
    seen = []
    for number in range(3):
        train(model, optimizer, 1, number)
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                parts = (net.first, net.layers[1], net.layers[0].norm, net.forward, net)
                seen += [part(batch(9)).detach().clone() for part in parts]
    return net, seen


@habit()
def generate_takes_more_passes_on_one_rank(job):
    class Writer(Net):
        @torch.no_grad()
        def generate(self, x, length):
            for _ in range(length):
                x = self(x).tanh()
            return x

    model, optimizer = job.wrap(net := Writer())
    seen = []
    for number in range(3):
        train(model, optimizer, 1, number)
        seen.append(net.generate(batch(9), 1 + 2 * dist.get_rank()))
        dist.all_reduce(torch.ones(1, device=ranks.device()))
    return net, seen


@habit()
def a_gan_has_two_models(job):
    maker, make_optimizer = job.wrap(Net())
    judge, judge_optimizer = job.wrap(Net())
    for number in range(3):
        fake = maker(batch(number))
        step(judge_optimizer, judge(torch.cat([fake.detach(), batch(9)])).square().mean())
        step(make_optimizer, judge(fake).mean())
        judge_optimizer.zero_grad()
    return maker.module, judge.module


@habit()
def an_adaptive_weight_asks_for_one_gradient(job):
    class Adaptive(Net):
        def forward(self, x):
            output = super().forward(x)
            weights = self.last.weight, self.layers[1].linear.weight
            slopes = torch.autograd.grad(output.abs().mean(), weights, retain_graph=True)
            return output / sum(slope.norm() for slope in slopes)

    train(*job.wrap(net := Adaptive()))
    return net


@habit()
def a_gradient_penalty_is_trained(job):
    class Critic(Net):
        def forward(self, x):
            output = super().forward(x.requires_grad_())
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            return output + slope

    train(*job.wrap(net := Critic()))
    return net


@habit()
def torch_func_differentiates_the_model(job):
    train(*job.wrap(net := Net()), steps=1)
    return torch.func.jacrev(net)(batch(9)[0])


def _checkpointed(job, reentrant, inner, views=1):
    class Recomputed(Layer):
        def forward(self, x):
            if inner:
                return x + checkpoint(self.linear, self.norm(x), use_reentrant=reentrant).tanh()
            return super().forward(x)

    class Siamese(Net):
        def encode(self, x):
            x = self.first(x)
            for layer in self.layers:
                x = layer(x) if inner else checkpoint(layer, x, use_reentrant=reentrant)
            return self.last(x)

        def forward(self, x):
            return sum(self.encode(x * (1 + view)) for view in range(views))

    options = {"static_graph": True} if reentrant and views > 1 else {}
    train(*job.wrap(net := Siamese(Recomputed), ddp_only=options))
    return net


@habit()
def activations_are_recomputed(job):
    return [_checkpointed(job, reentrant, inner) for reentrant in (0, 1) for inner in (0, 1)]


@habit(stages=(2, 3))
def two_views_share_recomputed_layers(job):
    return [_checkpointed(job, reentrant, inner=False, views=2) for reentrant in (False, True)]


@habit(tolerance=0.02)
def activations_are_recomputed_under_autocast(job):
    with autocast():
        torch.set_autocast_cache_enabled(False)  # it would keep the weights of the first step
        return [_checkpointed(job, False, inner) for inner in (False, True)]


@habit(tolerance=0.02)
def a_router_leaves_autocast(job):
    class Routed(Layer):
        def forward(self, x):
            with autocast(False):
                scores = self.linear(x.float())
            self.seen = scores.dtype
            return checkpoint(super().forward, x, use_reentrant=False) * scores.sigmoid()

    model, optimizer = job.wrap(net := Net(Routed))
    for number in range(3):
        with autocast():
            loss = model(batch(number)).float().square().mean()
        step(optimizer, loss)
    return net, net.layers[0].seen == torch.float32
