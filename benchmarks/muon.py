"""Muon8bit beside torch.optim.Muon: the error of each codec, the final loss, or a step's cost."""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardq8
from benchmarks import measure, sharding, streams, sweep, tasks
from benchmarks.flags import positive
from shardq8._text import format_table
from shardq8.codecs import CODECS, Codec
from shardq8.codecs.lattice import Lattice
from shardq8.rules import Rule, Slot
from shardq8.rules.muon import Muon
from tests import ranks


class _Linear32(Lattice):
    block = 32


class _LinearMuon(Muon):
    """`lattice` stores a bounded slot in linear codes, with dither and a bf16 scale."""

    slots = (Slot("momentum_buffer", signed=True, bounded=True),)


FORMATS: dict[str, tuple[Codec, Rule]] = {
    "fp32": (CODECS["fp32"], Muon()),
    "lattice": (CODECS["lattice"], Muon()),
    "dynamic": (CODECS["dynamic"], Muon()),
    "linear, 128": (CODECS["lattice"], _LinearMuon()),
    "linear, 32": (_Linear32(), _LinearMuon()),
}


def _orthogonalised(direction: Tensor) -> Tensor:
    """In fp32, so that bf16's own error does not hide the codec's."""
    x = direction.T if len(direction) > direction.shape[1] else direction
    x = (x.double() / x.double().norm().clamp(min=1e-7)).float()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.flatten()


def errors(gradients: Iterable[list[Tensor]]) -> Tensor:
    """Of every fifth update with each of FORMATS but the first, relative to the first's."""
    momenta: dict[tuple[str, int], Tensor] = {}
    squares = torch.zeros(len(FORMATS), dtype=torch.float64)
    for step, grads in enumerate(gradients, 1):
        for index, grad in enumerate(grads):
            directions = []
            for name, (codec, rule) in FORMATS.items():
                state = [momenta.get((name, index), torch.zeros(grad.numel()))]
                direction, state = rule.update(grad, grad.flatten(), state, 0, (0.95, 1), step)
                (momenta[name, index],) = codec.decode(rule, codec.encode(rule, state, 0, step))
                directions.append(direction.view_as(grad))
            if step % 5 == 0:
                updates = torch.stack(list(map(_orthogonalised, directions))).double()
                updates[1:] -= updates[0]
                squares += updates.square().sum(dim=1)
    return (squares[1:] / squares[0]).sqrt()


def _codecs(args: argparse.Namespace) -> list[list[object]]:
    rows: list[list[object]] = [["gradients", *list(FORMATS)[1:]]]
    for name, stream in {"language model": streams.language_model, **streams.HOSTILE}.items():
        rows.append([name, *(f"{error:.1%}" for error in errors(stream(args.steps or 200)))])
    return rows


class Case(NamedTuple):
    is_ours: bool
    seed: int
    steps: int


def final_loss(case: Case) -> tuple[float, float]:
    """With Muon's bytes per weight. fp32 AdamW steps all but the blocks' matrices, in both runs."""
    torch.manual_seed(case.seed)
    task = tasks.language_model(tasks.Size())
    hidden = {param: None for param in task.model.blocks.parameters() if param.dim() == 2}
    adamw = torch.optim.AdamW([p for p in task.model.parameters() if p not in hidden], **task.hyper)
    cls = shardq8.Muon8bit if case.is_ours else torch.optim.Muon
    muon = cls(list(hidden), weight_decay=0.01, adjust_lr_fn="match_rms_adamw")

    def step_muon(*_: object) -> None:
        muon.param_groups[0]["lr"] = adamw.param_groups[0]["lr"]
        muon.step()

    adamw.register_step_post_hook(step_muon)
    loss = tasks.train(task, adamw, case.steps, case.seed, points=1)[case.steps]
    return loss, shardq8.state_size(muon).bytes / sum(param.numel() for param in hidden)


def _quality(args: argparse.Namespace) -> list[list[object]]:
    pairs = itertools.product(range(args.seeds), (False, True))
    cases = [Case(is_ours, seed, args.steps or 1000) for seed, is_ours in pairs]
    losses, sizes = torch.tensor(sweep.run(final_loss, cases, args)).view(-1, 2, 2).unbind(2)
    losses = torch.cat([losses, losses.diff()], dim=1)
    named = {**dict(enumerate(losses)), "mean": losses.mean(0)}
    if args.seeds > 1:
        named["standard error"] = losses.std(0) / args.seeds**0.5
    return [
        ["seed", "torch", "Muon8bit", "difference"],
        *([name, *(f"{loss:.4f}" for loss in row)] for name, row in named.items()),
        ["bytes per weight", *(f"{size:.3f}" for size in sizes[0]), ""],
    ]


def costs(layers: int, width: int, steps: int) -> dict[str, tuple[float, float]]:
    """Each contender's seconds and bytes sent in a whole training step. They take turns."""

    def stepper(cls: type[torch.optim.Optimizer], stage: int | None) -> Callable[[], object]:
        module, inputs = sharding.stack(layers, width), torch.randn(4, width)
        optimizer = cls(module.parameters())
        if stage:
            model, _ = shardq8.shard(module, optimizer, stage)
        else:
            model = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        return lambda: (model(inputs).sum().backward(), optimizer.step(), optimizer.zero_grad())

    steppers = {
        f"{cls.__name__}, {f'stage {stage}' if stage else 'DDP'}": stepper(cls, stage)
        for cls, stage in itertools.product((torch.optim.Muon, torch.optim.AdamW), (None, 1, 2))
    }
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in steppers}
    for _, (name, step) in itertools.product(range(2 + steps), steppers.items()):
        before = measure.bytes_written()
        seconds = measure.seconds(lambda step=step: (step(), dist.barrier()))
        samples[name].append((seconds, measure.bytes_written() - before))
    return {
        name: tuple(map(statistics.median, zip(*found[2:], strict=True)))
        for name, found in samples.items()
    }


def _speed(args: argparse.Namespace) -> list[list[object]]:
    by_rank = ranks.run(costs, args.ranks, args.layers, args.width, args.steps or 7, timeout=3000)
    rows: list[list[object]] = [["contender", "step ms", "ratio", "sent B/param"]]
    for name, (seconds, _) in by_rank[0].items():
        ratio = by_rank[0][f"{name.partition(',')[0]}, DDP"][0] / seconds
        sent = statistics.mean(found[name][1] for found in by_rank) / args.layers / args.width**2
        rows.append([name, f"{seconds * 1e3:.0f}", f"{ratio:.2f}", f"{sent:.2f}"])
    return rows


def main() -> None:
    parts = {"codecs": _codecs, "quality": _quality, "speed": _speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--steps", type=positive, help="in place of each part's own number")
    parser.add_argument("--seeds", type=positive, default=5, help="for quality")
    for flag, default in {"ranks": 2, "layers": 16, "width": 256}.items():
        parser.add_argument(f"--{flag}", type=positive, default=default, help="for speed")
    sweep.add_flags(parser)
    args = parser.parse_args()
    print(f"{measure.machine()}\n{format_table(parts[args.part](args))}")


if __name__ == "__main__":
    from benchmarks import muon  # under this name other processes can import its functions

    muon.main()
