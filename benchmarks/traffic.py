"""Compares the bytes and the time of a training step with DDP's, on a slow link and on loopback.

python -m benchmarks.traffic measured   # the slow link needs root and iproute2
python -m benchmarks.traffic computed   # for clusters of H100s
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks import cluster, contenders, measure, namespaces, sharding, sockets, sweep
from benchmarks.flags import positive
from shardq8._text import format_table
from tests import ranks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
CONTENDERS = ("bf16_compress_hook", "PowerSGD", "stage 2", "compress", "compress, step_in_backward")
GIGABITS = 1


class Case(NamedTuple):
    """All contenders are in one case, so that a log never mixes the times of two runs."""

    ranks: int
    dtype: str
    link: str
    names: tuple[str, ...]
    layers: int
    width: int
    steps: int


def warm_stepper(name: str, dtype: str, layers: int, width: int) -> Callable[[], None]:
    """A whole training step, on a batch of one so that little of it is arithmetic."""
    module = sharding.stack(layers, width)
    for weight in module.parameters():
        weight.detach().mul_(3**0.5)  # or gradients would vanish into slow, denormal numbers
    module.to(DTYPES[dtype])
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(1, width, dtype=DTYPES[dtype])
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5, fused=True)
    model = contenders.wrap(name, module, optimizer)

    def step() -> None:
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    # DDP rebuilds its buckets in the second step, and PowerSGD starts in the third.
    for _ in range(3 if name == "PowerSGD" else 2):
        step()
    return step


def seconds_and_bytes(name: str, case: Case) -> tuple[float, float]:
    """The median time of a step, and what the mean rank sends in one."""
    step, times = warm_stepper(name, case.dtype, case.layers, case.width), []
    if case.link == "limited":
        namespaces.limit(GIGABITS)

    def work() -> None:
        times.extend(measure.seconds(lambda: (step(), dist.barrier())) for _ in range(case.steps))

    sent = int(sockets.bytes_sent(work).sum())
    return statistics.median(times), sent / case.steps / case.ranks


def costs(case: Case) -> dict[str, tuple[float, float]]:
    run = namespaces.run if case.link == "limited" else ranks.run
    return {n: run(seconds_and_bytes, case.ranks, n, case, timeout=900)[0] for n in case.names}


def transfer_rates(gigabits: float, size: int) -> dict[str, float]:
    """The Gbit/s that plain sends of `size` bytes reach on three ranks, to check the limit."""
    namespaces.limit(gigabits)
    rank, buffers = dist.get_rank(), torch.zeros(2, size, dtype=torch.uint8)

    def rate(pairs: list[tuple[int, int]], through_one_link: int) -> float:
        def work() -> None:
            numbered = list(zip(buffers, pairs, strict=False))
            works = [dist.irecv(buffer, i) for buffer, (i, j) in numbered if j == rank]
            dist.barrier()  # or gloo's request for the data would queue behind other data
            works += [dist.isend(buffer, j) for buffer, (i, j) in numbered if i == rank]
            for each in works:
                each.wait()
            dist.barrier()

        return through_one_link * size * 8e-9 / measure.seconds(work)

    return {
        "one way": rate([(0, 1)], 1),
        "each way at once": rate([(0, 1), (1, 0)], 1),
        "one rank to two": rate([(0, 1), (0, 2)], 2),
        "two ranks to one": rate([(1, 0), (2, 0)], 2),
    }


def _table(results: dict[Case, dict[str, tuple[float, float]]], links: list[str]) -> str:
    timings = (f"{link} {column}" for link in links for column in ("ms", "speed-up"))
    rows = [["contender", "weights", "ranks", "sent B/param", "over DDP's", *timings]]
    for case in (case for case in results if case.link == links[0]):
        for name, (_, sent) in results[case].items():
            row = [name, case.dtype, case.ranks, f"{sent / case.layers / case.width**2:.3f}"]
            row.append(f"{sent / results[case]['DDP'][1]:.3f}")
            for found in (results[case._replace(link=link)] for link in links):
                row += [f"{found[name][0] * 1e3:.0f}", f"{found['DDP'][0] / found[name][0]:.2f}"]
            rows.append(row)
    return format_table(rows, text_columns=2)


def _measured(args: argparse.Namespace) -> None:
    print(f"{measure.machine()}, {args.layers * args.width**2 / 1e6:.0f}M parameters")
    print(f"One thread per rank. PowerSGD has rank {contenders.POWER_SGD_RANK}.")
    if "limited" in args.links:
        rates = namespaces.run(transfer_rates, 3, GIGABITS, 2**25)[0]
        found = ", ".join(f"{rate:.2f} {how}" for how, rate in rates.items())
        print(f"Plain transfers over links limited to {GIGABITS} Gbit/s: {found}", flush=True)
    cases = []
    for dtype, size, link in itertools.product(args.dtypes, args.ranks, args.links):
        names = dict.fromkeys(n for n in ("DDP", *args.contenders) if contenders.runs_on(n, size))
        cases.append(Case(size, dtype, link, tuple(names), args.layers, args.width, args.steps))
    print(_table(dict(zip(cases, sweep.run(costs, cases, args), strict=True)), args.links))


def main() -> None:
    links = ["limited", "loopback"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("measured", "computed"))
    parser.add_argument("--ranks", type=positive, nargs="+", default=[2, 4])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--links", nargs="+", choices=links, default=links)
    parser.add_argument("--contenders", nargs="+", choices=contenders.NAMES, default=CONTENDERS)
    for flag, default in {"layers": 64, "width": sharding.WIDTH, "steps": 3}.items():
        parser.add_argument(f"--{flag}", type=positive, default=default)
    sweep.add_flags(parser)
    parser.set_defaults(jobs=1)  # two at a time would disturb each other's times
    args = parser.parse_args()
    if args.part == "computed":
        print(cluster.report())
    elif min(args.ranks) < 2:
        parser.error("one rank sends nothing")
    elif "limited" in args.links and not namespaces.available():
        parser.error("the limited link needs root and iproute2. Try --links loopback.")
    else:
        _measured(args)


if __name__ == "__main__":
    from benchmarks import traffic  # under this name the ranks can import its functions

    traffic.main()
