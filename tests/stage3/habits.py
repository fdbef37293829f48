"""What users' scripts do under DDP. Each habit returns whatever must come out the same."""

import contextlib
import copy
import io

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import distribute_tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from tests import ranks
from tests.stage3.harness import WIDTH, Layer, Net, batch, snapshot, step, train

HABITS = {}
UNUSED = {"find_unused_parameters": True}


def habit(stages=(1, 2, 3), tolerance=2e-5):
    def register(function):
        HABITS[function.__name__] = function, stages, tolerance
        return function

    return register


def autocast(enabled=True):
    return torch.autocast(ranks.device().type, torch.bfloat16, enabled)


# Writes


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


# Parameters


@habit()
def a_list_from_before_wrapping_clips(job):
    params = list((net := Net().to(ranks.device())).parameters())
    names = {param: name for name, param in net.named_parameters()}
    params[0].no_decay = True
    model, optimizer = job.wrap(net, params)
    texts = []
    for number in range(3):
        model(batch(number)).square().mean().backward()
        texts.append(float(f"{clip_grad_norm_(params, 0.1):.4f}"))
        clip_grad_value_(params, 0.01)
        optimizer.step()
        optimizer.zero_grad()
    assert [names[param] for param in net.parameters()] == list(names.values())
    assert net.first.weight.no_decay
    return net, params, texts


@habit()
def gradient_hooks_see_whole_local_gradients(job):
    net, seen = Net().to(ranks.device()), []
    mask = torch.arange(WIDTH, device=ranks.device())[:, None] > 2
    early = net.first.weight.register_hook(lambda grad: grad * mask)
    model, optimizer = job.wrap(net)
    weight, bias = net.layers[0].linear.weight, net.layers[1].linear.bias
    weight.register_hook(lambda grad: seen.append(grad.clone()))
    weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum() * (p is bias)))
    train(model, optimizer, 2)
    early.remove()
    train(model, optimizer, 1, 2)
    return net, seen


@habit()
def statistics_are_of_the_whole_weight(job):
    train(*job.wrap(net := Net()), steps=1)
    found = []
    for weight in (net.first.weight, net.layers[1].linear.bias.data):
        found += [getattr(weight, name)().item() for name in ("norm", "mean", "std", "sum", "min")]
        found += [weight.abs().max().item(), float(weight.detach().norm(1)), weight.argmax().item()]
        found += [float(f"{weight.pow(2).mean().sqrt():.4f}"), bool(weight.isnan().any())]
        found += [int((weight > 0).sum()), weight.tolist(), weight[0], weight.sum(0), len(weight)]
        found += [torch.from_numpy(weight.detach().cpu().numpy()), weight.norm(float("inf"))]
    return found, nn.utils.parameters_to_vector(net.parameters())


@habit(stages=(1, 3))
def gradients_are_read_and_edited(job):
    model, optimizer = job.wrap(net := Net())
    seen = []
    for number in range(3):
        model(batch(number)).square().mean().backward()
        grad = net.layers[0].linear.weight.grad
        seen += [
            grad.abs().mean().item(),
            grad[3].clone(),
            torch.stack([p.grad.norm() for p in net.parameters()]),
        ]
        grad.sub_(grad.mean(1, keepdim=True))
        net.first.weight.grad[4:] = 0
        net.last.bias.grad = torch.ones(WIDTH, device=ranks.device()) / 100
        net.last.weight.grad = None
        dist.all_reduce(net.first.bias.grad)
        optimizer.step()
        model.zero_grad(set_to_none=False)
    return net, seen


@habit()
def a_penalty_reads_weights_outside_forward(job):
    model, optimizer = job.wrap(net := Net())
    for number in range(3):
        x = batch(number)
        penalty = sum(param.square().sum() for param in net.parameters())
        direct = (x @ net.layers[0].linear.weight.T + net.first.bias).square().mean()
        step(optimizer, (model(x).square().mean() + penalty / 100 + direct) * (1 + dist.get_rank()))
    return net


@habit(stages=(1, 3))
def sam_climbs_before_it_steps(job):
    model, optimizer = job.wrap(net := Net())
    for number in range(3):
        model(batch(number)).square().mean().backward()
        norm = torch.norm(torch.stack([p.grad.norm(p=2) for p in net.parameters()]), p=2)
        before = {p: p.data.clone() for p in net.parameters()}
        with torch.no_grad():
            for param in net.parameters():
                param.add_(param.grad * (0.05 / norm).to(param))
        optimizer.zero_grad()
        model(batch(number)).square().mean().backward()
        for param in net.parameters():
            param.data = before[param]
        optimizer.step()
        optimizer.zero_grad()
    return net


@habit(stages=(3,))
def an_average_is_kept_in_the_users_own_dtensor(job):
    model, optimizer = job.wrap(net := Net())
    weight, average = net.first.weight, torch.zeros(WIDTH, WIDTH, device=ranks.device())
    if job.stage:
        average = distribute_tensor(
            average, weight.device_mesh, weight.placements, src_data_rank=None
        )
    train(model, optimizer, 1)
    weight.data.add_(average.lerp_(weight.detach(), 0.5))
    return net, average


@habit()
def layers_are_frozen_and_thawed(job):
    model, optimizer = job.wrap(net := Net(), ddp_only=UNUSED)
    for number, frozen in enumerate([net.layers[0], net.first, nn.Identity(), net.layers[1].norm]):
        frozen.requires_grad_(False)
        train(model, optimizer, 1, number)
        frozen.requires_grad_(True)
    return net


@habit()
def weights_are_parametrized_and_pruned(job):
    net = Net().to(ranks.device())
    parametrizations.weight_norm(net.layers[0].linear)
    parametrizations.spectral_norm(net.first)
    prune.l1_unstructured(net.layers[1].linear, "weight", 0.3)
    train(*job.wrap(net))
    return net


@habit()
def a_block_has_two_dtypes(job):
    class Mixed(Layer):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(WIDTH, dtype=torch.bfloat16))

        def forward(self, x):
            return super().forward(x) + 0 * self.scale

    train(*job.wrap(net := Net(Mixed)), steps=1)
    return {name: param for name, param in net.named_parameters() if "scale" not in name}


# Unused weights, failed passes and accumulation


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


# Forward passes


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


# Ranks that differ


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


# Copies, averages and changes of structure


@habit()
def torchs_averaged_model_follows(job):
    before = copy.deepcopy(net := Net().to(ranks.device())).requires_grad_(False)
    model, optimizer = job.wrap(net)
    averages = [AveragedModel(net), AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5))]
    state = {name: values.clone() for name, values in net.state_dict().items()}
    for number in range(3):
        train(model, optimizer, 1, number)
        for average in averages:
            average.update_parameters(net)
        for kept, live in zip(before.parameters(), net.parameters(), strict=True):
            kept.lerp_(live.detach(), 0.5)
        for name, values in net.state_dict().items():
            state[name].mul_(0.9).add_(values, alpha=0.1)
    with torch.no_grad():
        return averages, before, state, averages[1](batch(9))


@habit()
def gathered_gives_whole_weights_and_keeps_changes(job):
    model, optimizer = job.wrap(net := Clip())
    train(model, optimizer, 2)
    with job.gathered(model):
        assert {type(param) for param in net.parameters()} == {nn.Parameter}
        copied, file = copy.deepcopy(net), io.BytesIO()
        if dist.get_rank() == 0:
            torch.save(net, file)
            output = net(batch(9))
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            torch.testing.assert_close(loaded(batch(9)), output)
            assert b"shardq8" not in file.getvalue()
        if dist.get_rank() == 0 or not job.stage:
            nn.init.eye_(net.first.weight)
            net.logit_scale.data.fill_(0.75)
    with job.gathered(net.layers[1]):
        net.layers[1].linear.bias.data[3:] = 0.5
        partly = model(batch(9)).detach() if job.stage == 3 else net(batch(9)).detach()
    train(model, optimizer, 2, 2)
    return net, copied, partly


@habit(stages=(1, 3))
def gathered_has_gradients_and_keeps_hooks(job):
    model, optimizer = job.wrap(net := Net())
    prune.identity(net.last, "weight")
    with job.gathered(net):
        net.layers[0].linear.bias.register_hook(lambda grad: grad * 0)
    model(batch(9)).sum().backward()
    with job.gathered(net):
        net.zero_grad()
    prune.remove(net.last, "weight")
    for number in range(2):
        model(batch(number)).square().mean().backward()
        with job.gathered(net):
            norm = clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return net, norm


@habit(stages=(2, 3))
def a_layer_is_added_after_wrapping(job):
    """DDP would let it diverge, so under DDP it is there from the start."""
    net, added = nn.Sequential(Layer(), Layer()), nn.Linear(WIDTH, WIDTH).to(ranks.device())
    params = list(net.to(ranks.device()).parameters())
    model, optimizer = job.wrap(net if job.stage else net.append(added), params)
    if job.stage:
        net.append(added)
    optimizer.add_param_group({"params": added.parameters()})
    train(model, optimizer)
    return net


@habit()
def the_model_is_moved_and_cast_after_training(job):
    train(*job.wrap(net := Net()), steps=1)
    kept = snapshot(net)
    with torch.no_grad():
        return kept, net.double()(batch(9).double()), net.float().cpu()(batch(9).cpu())
