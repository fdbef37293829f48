"""What a training step costs the host, at real sizes, beside DDP and FSDP2.

One process plays rank 0 on a hollow pretend GPU: large tensors have no memory, and kernels and
collectives do nothing. What is left is Python and torch's dispatch, which a real GPU must wait for.
Every contender steps with AdamW8bit, and they take turns.
"""

import argparse
import contextlib
import gc
import logging
import operator
import statistics
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardq8
from benchmarks import measure, shapes
from benchmarks.flags import positive
from shardq8._text import format_table
from shardq8.comm.group import Group, Pending
from shardq8.kernels.cuda import runtime
from shardq8.parallel.functions import tensors_in
from tests import pretend_gpu, ranks

MODELS = {
    "llama-7b": (shapes.llama_7b(), torch.bfloat16),
    "gpt2": (shapes.gpt2(768, 12), torch.float32),
    "resnet50": (shapes.resnet50(), torch.float32),
}
CONTENDERS = ("DDP", "FSDP2", "stage 1", "stage 2", "overlap_step", "FSDP2, resharding", "stage 3")
PHASES = ("forward", "backward", "clip", "step")


class Cost(NamedTuple):
    milliseconds: dict[str, list[float]]
    """The CPU time of each phase in each round."""
    launches: dict[str, int]
    collectives: int
    tables: int
    waits: int
    scattered: list[int]
    """The bytes of each reduce-scatter that our reducer started."""
    exposed: list[int]
    """Of those, the ones that were awaited before any more of the backward pass had run."""


class _Gradients(torch.autograd.Function):
    """Gives each of a layer's parameters a gradient, and computes nothing."""

    calls = 0

    @staticmethod
    def forward(context: Any, inputs: Tensor, *params: Tensor) -> Tensor:
        context.save_for_backward(inputs, *params)
        return torch.empty_like(inputs)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, ...]:
        _Gradients.calls += 1
        return grad, *map(torch.empty_like, context.saved_tensors[1:])


class _Layer(nn.ParameterList):
    __call__ = nn.Module.__call__

    def forward(self, inputs: Tensor) -> Tensor:
        return _Gradients.apply(inputs, *self.parameters())


def hollow_model(layers: list[shapes.Shapes], dtype: torch.dtype) -> Any:
    return nn.Sequential(
        *(_Layer(torch.empty(s, dtype=dtype, device="cuda") for s in layer) for layer in layers)
    )


def _phases(name: str, contender: str, **options: Any) -> dict[str, Callable[[], object]]:
    model = hollow_model(*MODELS[name])
    if is_fsdp := contender.startswith("FSDP2"):
        mesh = init_device_mesh("cuda", (dist.get_world_size(),))
        # At stages 1 and 2 the weights stay whole for backward, and at stage 3 they do not.
        for module in (*model, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=contender != "FSDP2")
    else:  # FSDP2 refuses it
        model.to(memory_format=torch.channels_last)
    optimizer = shardq8.AdamW8bit(params := list(model.parameters()))
    if contender == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif contender == "overlap_step":
        model, _ = shardq8.shard(model, optimizer, stage=2, overlap_step=True, **options)
    elif not is_fsdp:
        model, _ = shardq8.shard(model, optimizer, stage=int(contender[-1]), **options)
    inputs, outputs = torch.empty((), device="cuda", requires_grad=True), []
    clip = optimizer.grad_norm if options.get("step_in_backward") else None  # which cannot clip
    return {
        "forward": lambda: outputs.append(model(inputs)),
        "backward": lambda: outputs.pop().backward(inputs.detach()),
        "clip": clip or (lambda: nn.utils.clip_grad_norm_(params, 1.0)),  # as Lightning calls it
        "step": optimizer.step,
        "zero": lambda: (optimizer.zero_grad(), setattr(inputs, "grad", None)),
    }


@contextlib.contextmanager
def _watching_reduce_scatters() -> Iterator[tuple[list[int], list[int]]]:
    scattered, exposed = [], []

    def watching(start: Callable[..., Pending], inputs_at: int) -> Callable[..., Pending]:
        def watched(group: Group, *args: Any) -> Pending:
            pending, left_at = start(group, *args), _Gradients.calls
            scattered.append(size := sum(each.nbytes for each in tensors_in(args[inputs_at])))

            def note_wait() -> None:
                if _Gradients.calls == left_at:
                    exposed.append(size)

            pending.works = [*pending.works, types.SimpleNamespace(wait=note_wait)]
            return pending

        return watched

    with mock.patch.multiple(
        Group,
        reduce_scatter=watching(Group.reduce_scatter, 0),
        reduce_scatter_each=watching(Group.reduce_scatter_each, 1),
    ):
        yield scattered, exposed


def _counted(phases: dict[str, Callable[[], object]], milliseconds: dict[str, list[float]]) -> Cost:
    seen = {}
    with (
        mock.patch.object(runtime, "upload", side_effect=runtime.upload) as upload,
        _watching_reduce_scatters() as (scattered, exposed),
    ):
        for phase, work in phases.items():
            with pretend_gpu.watch() as seen[phase]:
                work()
    return Cost(
        milliseconds,
        {phase: activity.launches for phase, activity in seen.items()},
        sum(activity.collectives for activity in seen.values()),
        upload.call_count,
        sum(activity.waits.total() for activity in seen.values()),
        scattered,
        exposed,
    )


def costs(model: str, contenders: Sequence[str], rounds: int, **options: Any) -> dict[str, Cost]:
    """Measures each contender inside `ranks.run_hollow`. `options` are for `shard`."""
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    steppers = {contender: _phases(model, contender, **options) for contender in contenders}
    times = {name: {phase: [] for phase in phases} for name, phases in steppers.items()}
    warm_up = 2  # DDP remakes its buckets in its second pass
    gc.freeze()
    for _ in range(warm_up + rounds):
        for name, phases in steppers.items():
            for phase, work in phases.items():
                start = time.process_time()
                work()
                times[name][phase].append(1e3 * (time.process_time() - start))
    return {
        name: _counted(phases, {phase: times[name][phase][warm_up:] for phase in PHASES})
        for name, phases in steppers.items()
    }


def _row(name: str, beside: dict[str, Cost]) -> list[object]:
    cost, peer = beside[name], CONTENDERS[-2] if name in CONTENDERS[-2:] else "FSDP2"

    def ratio(other: str, *phases: str) -> str:
        """The machine's speed drifts, so each round is compared with the other's same round."""
        own, theirs = (
            map(sum, zip(*map(each.milliseconds.get, phases), strict=True))
            for each in (cost, beside[other])
        )
        return f"{statistics.median(map(operator.truediv, own, theirs)):.2f}"

    return [
        *(f"{statistics.median(cost.milliseconds[phase]):.1f}" for phase in PHASES),
        ratio(peer, "forward", "backward", "step"),
        ratio(peer, "backward", "step"),
        ratio("DDP", "step"),
        "/".join(str(cost.launches[phase]) for phase in PHASES),
        cost.collectives,
        cost.tables,
        cost.waits,
        f"{sum(cost.exposed) / sum(cost.scattered):.0%}" if cost.scattered else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", type=positive, nargs="+", default=[8, 64, 512])
    parser.add_argument("--rounds", type=positive, default=15)
    args = parser.parse_args()
    titles = ["model", "contender", "ranks", *(f"{phase} ms" for phase in PHASES)]
    titles += ["f+b+s/FSDP2", "b+s/FSDP2", "step/DDP", "launches", "collectives", "tables"]
    rows: list[list[object]] = [[*titles, "waits", "exposed"]]
    for model in args.models:
        for size in args.ranks:
            found = ranks.run_hollow(costs, size, model, CONTENDERS, args.rounds, timed=True)
            rows += [[model, name, size, *_row(name, found)] for name in found]
    print(f"{measure.machine()}\n{format_table(rows, text_columns=2)}")


if __name__ == "__main__":
    from benchmarks import host_cost  # under this name the rank can import its functions

    host_cost.main()
