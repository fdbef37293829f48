"""Predicts a step's time, by running the real code on a hollow pretend GPU that has clocks."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch

from benchmarks import stand_in, trainers
from benchmarks.shapes import Shapes
from shardq8.comm import nodes
from tests import pretend_gpu, ranks
from tests.pretend_gpu import hollow_host, log, timeline
from tests.pretend_gpu.timeline import Hardware

WARM_UP = 2
"""DDP remakes its buckets in its second step."""
_LOGGED_STEPS = 3
"""The first starts on idle streams. A step is timed from the end of the second to the third's."""
_OF_UPDATES = ("shardq8_step", "shardq8_prepare", "aten::_fused_adamw_")


class Workload(NamedTuple):
    blocks: list[Shapes]
    dtype: torch.dtype
    ranks: int
    seconds: float
    """One forward and one backward pass take so long together."""
    embeds: bool = False
    passes: int = 1
    bucket_mb: int | None = None
    clips: bool = False


class Prediction(NamedTuple):
    """One steady step. `busy` and `idle` are the seconds of the model's stream, and add up."""

    seconds: float
    busy: collections.Counter[str]
    """This is by the name of the kernel or collective that it ran."""
    idle: collections.Counter[str]
    """This is by the name of what it waited for, and of what came next."""
    host_step: float
    """The host's CPU kernels take so many seconds, whether or not they are hidden."""
    device_bytes: collections.Counter[str]
    """Kernels on any stream move these in device memory. The passes are left out."""

    @property
    def own_bytes(self) -> int:
        """These are the bytes that are moved outside the passes and the optimizer's kernel."""
        return sum(size for name, size in self.device_bytes.items() if name not in _OF_UPDATES)


def predict(name: str, workload: Workload, machines: Sequence[Hardware]) -> list[Prediction]:
    """Runs a contender once for each size of node, since the code may depend on that."""
    logs = {
        node: ranks.run_hollow(_logged, workload.ranks, name, workload, node)
        for node in {machine.node for machine in machines}
    }
    return [_last_step(*logs[machine.node], machine) for machine in machines]


def _logged(name: str, workload: Workload, node: int) -> tuple[list[log.Entry], list[list[int]]]:
    nodes.numbers_of = lambda world: [rank // node for rank in range(world.size)]
    module = stand_in.model(
        workload.blocks, workload.dtype, "cuda", workload.seconds, workload.embeds
    )
    inputs = torch.empty((), device="cuda")
    options = workload.passes, workload.bucket_mb, workload.clips
    with hollow_host.untouched(), pretend_gpu.following_workers():
        step = trainers.stepper(name, module, inputs, *options)
        for _ in range(WARM_UP):
            step()
        with pretend_gpu.watch() as seen:
            for _ in range(_LOGGED_STEPS):
                step()
    return seen.log, [list(each.members) for each in pretend_gpu.communicators()]


def _last_step(entries: list[log.Entry], members: list[list[int]], machine: Hardware) -> Prediction:
    """A step may end with work under way, so this goes from one backward's end to the next."""
    spans = timeline.play(entries, machine, members)
    layers = [at for at, span in enumerate(spans) if span.entry.name == stand_in.BACKWARD]
    before, last = layers[-1 - len(layers) // _LOGGED_STEPS], layers[-1]
    busy, idle, moved = (collections.Counter() for _ in range(3))
    host_step = 0.0
    for span in spans[before + 1 : last + 1]:
        entry, seconds = span.entry, span.end - span.start
        if entry.stream == log.HOST:
            host_step += seconds
        elif entry.kind == "kernel":
            moved[entry.name] += entry.bytes
        if entry.stream == spans[last].entry.stream:
            busy[entry.name] += seconds
            idle[f"{span.awaited} before {entry.name}"] += span.idle
    return Prediction(spans[last].end - spans[before].end, +busy, +idle, host_step, +moved)
