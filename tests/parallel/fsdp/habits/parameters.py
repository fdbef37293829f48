"""Scripts that read, hook and rearrange their parameters."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import distribute_tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parametrizations, prune

from tests import ranks
from tests.parallel.fsdp.habits.table import UNUSED, habit
from tests.parallel.fsdp.harness import WIDTH, Layer, Net, batch, snapshot, step, train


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


@habit()
def a_trained_model_is_wrapped_trained_unwrapped_and_trained(job):
    """As when an adapter is added to a tuned model, and then merged into it."""

    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.head = inner, nn.Linear(WIDTH, WIDTH)
            self.more = nn.Sequential(Layer(), Layer())

        def forward(self, x):
            return self.head(self.more(self.inner.forward(x)))  # PEFT also passes the hooks by

    jobs = [job.wrap(net := Net())]
    train(*jobs[-1])
    net.layers[0].requires_grad_(False)
    torch.manual_seed(dist.get_rank())
    outer = Wrapper(net)
    jobs.append(job.wrap(outer, [p for p in outer.parameters() if p.requires_grad]))
    train(*jobs[-1])
    wrapped = snapshot(outer)
    if job.stage == 3:
        assert all(p.to_local().numel() < p.numel() for p in outer.more.parameters())
    del outer.head, outer.more
    train(*job.wrap(net.requires_grad_()))
    return wrapped, net


@habit()
def a_trained_part_gets_a_new_head_and_then_the_whole_trains_again(job):
    train(*job.wrap(net := Net()))
    torch.manual_seed(dist.get_rank())
    other = nn.Sequential(net.first, *net.layers, nn.Linear(WIDTH, 3))
    train(*job.wrap(other))
    between = snapshot(other)
    with job.gathered(net.last):
        old_head = net.last.weight.tolist(), type(net.last.weight) is nn.Parameter
    train(*job.wrap(net))
    return between, old_head, net


@habit()
def two_heads_take_turns_on_a_frozen_body(job):
    body = Net().requires_grad_(False)
    heads = [nn.Sequential(body, nn.Linear(WIDTH, width)) for width in (3, 4, 5)]
    jobs = [job.wrap(each, each[1].parameters()) for each in heads]
    for turn, (model, optimizer) in enumerate(jobs * 3):
        train(model, optimizer, steps=1, first=turn)
    sum(model(batch(9)).square().mean() for model, _ in jobs).backward()
    for _, optimizer in jobs:
        optimizer.step()
    return heads


@habit()
def a_new_parameter_starts_from_trained_rows(job):
    """As PEFT's trainable tokens do."""
    train(*job.wrap(net := Net()))
    net.row = nn.Parameter(net.first.weight[2].clone())
    net.last.register_forward_hook(lambda _, __, output: output * net.row)
    train(*job.wrap(net))
    return net


@habit()
def ties_are_found_by_address(job):
    net = Net().to(ranks.device())
    net.last.weight = net.first.weight
    train(*job.wrap(net), steps=1)
    weights = [*net.state_dict().values(), net.first.weight, net.first.weight.data]
    addresses = [weight.data_ptr() for weight in weights]
    return len(set(addresses)), [each != addresses[-1] for each in addresses]
