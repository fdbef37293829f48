"""Counts the bytes that cross between torchrun agents on this machine, in one step."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from benchmarks import contenders, sharding, sockets, traffic
from benchmarks.flags import positive
from shardq8._text import format_table
from tests import programs

CONTENDERS = ("stage 1", "stage 2", "compress", *(n for n in contenders.NAMES if "shard_size" in n))


def table(names: Sequence[str], dtype: str, layers: int, width: int) -> str:
    """Call it on every rank."""
    nodes, counts = [0] * dist.get_world_size(), {}
    dist.all_gather_object(nodes, int(os.environ["GROUP_RANK"]))
    for name in dict.fromkeys(("DDP", *(n for n in names if contenders.runs_on(n, len(nodes))))):
        sent = sockets.bytes_sent(traffic.warm_stepper(name, dtype, layers, width))
        between = sockets.crossing(sent, nodes)
        counts[name] = between, int(sent.sum()) - between
    rows = [["contender", "between the agents", "over DDP's", "within them"]]
    for name, (between, within) in counts.items():
        size = layers * width**2
        figures = between / size, between / counts["DDP"][0], within / size
        rows.append([name, *(f"{figure:.3f}" for figure in figures)])
    return f"Bytes per {dtype} parameter that all ranks send in a step\n{format_table(rows)}"


def _launch(sizes: Sequence[int], options: Sequence[str]) -> str:
    master = ("--master-addr=127.0.0.1", f"--master-port={programs.free_port()}")
    torchrun = (*programs.TORCHRUN, f"--nnodes={len(sizes)}", *master)
    with contextlib.ExitStack() as stack:
        agents = []
        for node, size in enumerate(sizes):
            own = (f"--node-rank={node}", f"--nproc-per-node={size}")
            command = (*torchrun, *own, "-m", "benchmarks.nodes", *options)
            agent = stack.enter_context(programs.started(*command, GLOO_SOCKET_IFNAME="lo"))
            # Its ranks would outlive a kill, so the agent is first asked to stop them.
            stack.callback(agent.wait, 60)
            stack.callback(agent.terminate)
            agents.append(agent)
        return "".join(map(programs.output_of, agents))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=contenders.NAMES, default=CONTENDERS)
    parser.add_argument(
        "--agents", type=positive, nargs="+", default=[2, 2], help="how many ranks each one has"
    )
    parser.add_argument("--dtypes", nargs="+", choices=traffic.DTYPES, default=list(traffic.DTYPES))
    parser.add_argument("--layers", type=positive, default=8)
    parser.add_argument("--width", type=positive, default=sharding.WIDTH)
    args = parser.parse_args()
    if len(args.agents) < 2:
        parser.error("--agents needs two numbers or more, as in --agents 4 4")
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        print(_launch(args.agents, sys.argv[1:]), end="")
        return
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    tables = [table(args.contenders, dtype, args.layers, args.width) for dtype in args.dtypes]
    if dist.get_rank() == 0:
        print(*tables, sep="\n\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
