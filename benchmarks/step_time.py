"""Compares the time of a whole training step with DDP's, ZeroRedundancyOptimizer's and FSDP2's.

predicted  computes it for Llama-7B on H100s, by running the real code on a pretend GPU with clocks
measured   times CPU ranks over 1 Gbit/s links, beside the prediction. It needs root and iproute2.
gpu        times real layers on this machine's GPUs
"""

import argparse
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks import measure, namespaces, prediction, shapes, stand_in, trainers
from benchmarks.flags import positive
from benchmarks.prediction import Prediction, Workload
from shardq8._text import format_table
from tests import ranks
from tests.pretend_gpu.timeline import Hardware

GIGABITS = 1
FLOPS = 400e12
LINKS = {"NVLink": Hardware(), "PCIe": Hardware(nvlink=None), "Ethernet": Hardware(node=4)}
MODELS = {"llama-7b": shapes.llama_7b(), "gpt2": shapes.gpt2(768, 12)}
NAMES = (*trainers.PEERS, *trainers.OURS)
_WITHOUT_OFFLOAD = (*trainers.PEERS[:3], "stage 1", "stage 1, overlap", "stage 2")
_WITHOUT_OFFLOAD += ("stage 2, overlap", "stage 2, compress", "stage 3")

ASSUMPTIONS = """\
Computed, not measured: {model} in bf16 on {ranks} H100s, with {tokens} tokens a rank in each pass.
- The passes do 6 FLOP for each weight and token at {flops:g} TFLOP/s, a third of them in forward.
- Every other kernel takes its bytes over {memory:g} GB/s. A launch costs the host {launch:g} us.
  Work on different streams does not compete for the GPU or its memory.
- NVLink carries {nvlink:g} GB/s each way. PCIe carries {bus:g}, for offload and without NVLink for
  collectives too. Ethernet joins nodes of {node} GPUs on NVLink, at {gigabits:g} Gbit/s a node.
- Collectives are rings at those rates, after {latency:g} us. Those of one communicator take turns.
- A step on the host takes its bytes over {host_memory:g} GB/s for each rank.
- With several passes, DDP, ZeroRedundancyOptimizer and stage 1 accumulate under no_sync.
"Kernels" and "exposed" are the time that the model's stream spends on other kernels than the
passes, and on waiting. "Own GB" move in device memory, outside the passes and the update."""


def _assumptions(args: argparse.Namespace) -> str:
    machine = LINKS["Ethernet"]
    figures = {name: getattr(machine, name) / 1e9 for name in ("memory", "host_memory", "bus")}
    figures |= {"nvlink": machine.nvlink / 1e9, "gigabits": machine.network * 8e-9}
    figures |= {"launch": machine.launch * 1e6, "latency": machine.latency * 1e6}
    return ASSUMPTIONS.format(**vars(args), **figures, node=machine.node, flops=FLOPS / 1e12)


def _predicted_cells(found: Prediction, ddp: Prediction) -> list[str]:
    passes = found.busy[stand_in.FORWARD] + found.busy[stand_in.BACKWARD]
    kernels = sum(found.busy[name] for name in found.device_bytes)
    times = passes, kernels, found.seconds - passes - kernels, found.host_step
    return [
        f"{1e3 * found.seconds:.1f}",
        f"{found.seconds / ddp.seconds:.3f}",
        *(f"{1e3 * each:.1f}" for each in times),
        f"{found.own_bytes / 1e9:.1f}",
    ]


def _explanation(found: Prediction) -> str:
    parts = ("runs", found.busy, 1e3, "ms"), ("waits for", found.idle, 1e3, "ms")
    return "\n".join(
        f"  {verb} {name}: {value * scale:.1f} {unit}"
        for verb, counts, scale, unit in (*parts, ("moves in", found.device_bytes, 1e-9, "GB"))
        for name, value in counts.most_common()
        if value * scale >= 0.05
    )


def _print_predicted(args: argparse.Namespace) -> None:
    blocks, machines = MODELS[args.model], [LINKS[link] for link in args.links]
    weights = sum(math.prod(shape) for block in blocks[1:] for shape in block)
    one_pass = Workload(blocks, torch.bfloat16, args.ranks, 6 * weights * args.tokens / FLOPS)
    found = {}
    for passes, name in itertools.product(args.passes, _with_ddp(args.contenders)):
        if name.endswith("no_sync" if passes == 1 else "in backward"):
            continue  # the first would repeat a row, and the second would step after each pass
        workload = one_pass._replace(embeds=True, passes=passes, clips=args.clip)
        for link, each in zip(
            args.links, prediction.predict(name, workload, machines), strict=True
        ):
            found[link, passes, name] = each
    rows = [["link", "contender", "passes", "step ms", "over DDP's", "passes ms", "kernels ms"]]
    rows[0] += ["exposed ms", "host's step ms", "own GB"]
    for link, passes, name in sorted(found, key=lambda key: (key[1], args.links.index(key[0]))):
        each = found[link, passes, name]
        rows.append([link, name, passes, *_predicted_cells(each, found[link, passes, "DDP"])])
        if args.explain:
            print(f"{link}, {name}, passes: {passes}\n{_explanation(each)}")
    print(f"{_assumptions(args)}\n{format_table(rows, text_columns=2)}")


def steady_seconds(step: Callable[[], None], steps: int, device: torch.device) -> float:
    """Returns the mean time from one step to the next, with no wait that a job would not make."""
    step()  # what it leaves under way makes up for what the last one does
    if device.type == "cpu":
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / steps
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record()
    for _ in range(steps):
        step()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1e3 / steps


def slow_link_workload(size: int, layers: int = 16, width: int = 1024) -> Workload:
    """Its passes take as long as DDP's traffic. A model has eight buckets, of at least 1 MiB."""
    model_bytes = 4 * layers * width**2
    seconds = 2 * model_bytes * (size - 1) / size / (GIGABITS * 1e9 / 8)
    bucket_mb = max(model_bytes // 2**23, 1)
    return Workload([[(width, width)]] * layers, torch.float32, size, seconds, bucket_mb=bucket_mb)


def _over_slow_links(name: str, workload: Workload, steps: int) -> float:
    module = stand_in.model(workload.blocks, workload.dtype, "cpu", workload.seconds)
    inputs = torch.empty(())
    step = trainers.stepper(name, module, inputs, workload.passes, workload.bucket_mb)
    for _ in range(prediction.WARM_UP):
        step()
    namespaces.limit(GIGABITS)
    return steady_seconds(step, steps, inputs.device)


def measured(name: str, workload: Workload, steps: int) -> float:
    """Returns the seconds of a step on CPU ranks, each of which has a link of limited speed."""
    details = name, workload, steps
    return statistics.mean(namespaces.run(_over_slow_links, workload.ranks, *details, timeout=900))


def _copying_speed() -> float:
    """Returns the bytes that one thread reads and writes in a second."""
    target, source = torch.ones(2, 1 << 24)
    return 2 * source.nbytes / min(measure.seconds(lambda: target.copy_(source)) for _ in range(5))


def _print_measured(args: argparse.Namespace) -> None:
    workload = slow_link_workload(args.ranks, args.layers, args.width)._replace(passes=args.passes)
    (memory,) = ranks.run(_copying_speed, 1)
    machine = Hardware(memory=memory, node=1, network=GIGABITS * 1e9 / 8)
    rows = [["contender", "step ms", "over DDP's"]]
    rows[0] += ["predicted ms", "over DDP's", "measured over predicted"] * args.check
    found = {}
    for name in _with_ddp(args.contenders):
        found[name] = [measured(name, workload, args.steps)]
        if args.check:
            found[name].append(prediction.predict(name, workload, [machine])[0].seconds)
        rows.append([name])
        for own, ddp in zip(found[name], found["DDP"], strict=True):
            rows[-1] += [f"{1e3 * own:.0f}", f"{own / ddp:.3f}"]
        rows[-1] += [f"{found[name][0] / own:.2f}"] * args.check
    print(
        f"{measure.machine()}, {args.ranks} ranks over gloo, each with {GIGABITS} Gbit/s.\n"
        f"{args.layers * args.width**2 / 1e6:.0f}M fp32 parameters, in buckets of "
        f"{workload.bucket_mb} MiB. In place of a GPU's arithmetic, the layers sleep for\n"
        f"{1e3 * workload.seconds:.0f} ms in both passes together, which is as long as DDP's "
        f"traffic. Memory copies {memory / 1e9:.1f} GB/s.\n{format_table(rows)}"
    )


def on_gpus(names: Sequence[str], layers: int, width: int, tokens: int, steps: int) -> list[float]:
    """Returns the seconds of each contender's step. Call it on every rank."""
    torch.cuda.set_device(device := ranks.device())
    like = {"dtype": torch.bfloat16, "device": device}
    found = []
    for name in names:
        module = nn.Sequential(*(nn.Linear(width, width, False, **like) for _ in range(layers)))
        step = trainers.stepper(name, module, torch.randn(tokens, width, **like))
        for _ in range(prediction.WARM_UP):
            step()
        found.append(steady_seconds(step, steps, device))
        torch.cuda.synchronize()
        del module, step
        gc.collect()
    return found


def _print_on_gpus(args: argparse.Namespace) -> None:
    gpus, names = torch.cuda.device_count(), _with_ddp(args.contenders)
    size, sizes = args.ranks or gpus, (args.layers, args.width, args.tokens, args.steps)
    found = ranks.run(on_gpus, size, names, *sizes, transport="nccl", timeout=900)[0]
    rows = [["contender", "step ms", "over DDP's"]]
    for name, seconds in zip(names, found, strict=True):
        rows.append([name, f"{1e3 * seconds:.1f}", f"{seconds / found[0]:.3f}"])
    print(
        f"{gpus} x {measure.machine(torch.device('cuda'))}, ranks: {size}, "
        f"{args.layers * args.width**2 / 1e6:.0f}M bf16 parameters, {args.tokens} tokens a rank\n"
        + "One rank sends nothing, so this shows only each contender's own work.\n" * (size == 1)
        + format_table(rows)
    )


def _with_ddp(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(("DDP", *names)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    forms = parser.add_subparsers(dest="form", required=True)

    def form(
        name: str, contenders: Sequence[str], **numbers: int | None
    ) -> argparse.ArgumentParser:
        own = forms.add_parser(name)
        own.add_argument("--contenders", nargs="+", choices=NAMES, default=contenders)
        for flag, default in numbers.items():
            own.add_argument(f"--{flag}", type=positive, default=default)
        return own

    predicted = form("predicted", NAMES, ranks=8, tokens=4096)
    predicted.add_argument("--model", choices=MODELS, default="llama-7b")
    predicted.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    predicted.add_argument("--passes", type=positive, nargs="+", default=[1, 4], help="in a step")
    predicted.add_argument("--clip", action="store_true", help="clip by the global norm")
    predicted.add_argument("--explain", action="store_true", help="list where the time goes")
    slow = form("measured", _WITHOUT_OFFLOAD, ranks=2, layers=16, width=1024, passes=1, steps=4)
    slow.add_argument("--check", action="store_true", help="predict the same steps too")
    form("gpu", _WITHOUT_OFFLOAD, ranks=None, layers=32, width=4096, tokens=4096, steps=10)
    args = parser.parse_args()
    if args.form == "gpu" and not torch.cuda.device_count():
        parser.error("torch sees no GPU.")
    if args.form != "gpu" and args.ranks < 2:
        parser.error("one rank sends nothing")
    if args.form == "measured" and not namespaces.available():
        parser.error("the limited link needs root and iproute2.")
    {"predicted": _print_predicted, "measured": _print_measured, "gpu": _print_on_gpus}[args.form](
        args
    )


if __name__ == "__main__":
    from benchmarks import step_time  # under this name the ranks can import its functions

    step_time.main()
