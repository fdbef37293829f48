"""Computes, from bytes and bandwidths alone, how long a step's communication takes on H100s."""

from typing import NamedTuple

from shardq8._text import format_table

PARAMETERS = 7e9
PLAIN, COMPRESSED = 2 * PARAMETERS, 1.0625 * PARAMETERS
NODE = 8
NVLINK = 450e9
# Bytes a second that a node can send, and receive meanwhile.
NETWORKS = {"NVLink": NODE * NVLINK, "InfiniBand": NODE * 400e9 / 8, "25 Gbit Ethernet": 25e9 / 8}

ASSUMPTIONS = """\
Computed, not measured: milliseconds of communication in a step of 7B bf16 parameters.
- A node has 8 H100s, each with 450 GB/s of NVLink each way. Nodes are joined by NVLink switches
  (which in practice end at 256 GPUs), by 8 x 400 Gbit/s of InfiniBand, or by one 25 Gbit/s port.
- Links run at their nominal rates, and a collective takes as long as its slowest link. Latency,
  the time to encode and overlap with the backward pass are left out.
- Plain data is 2 bytes an element, and compressed data 1.0625, both out and back.
- DDP and stage 2 use NCCL's rings, which cross each node's link once, not once for each GPU.
- compress sums plain gradients within each node, which sends one compressed copy to the owners.
  Each node gets one copy of the updates, and gathers it. In a single node all is compressed.
- shard_size=8 reduces and gathers plain data within a node, and all-reduces an eighth from each
  GPU between nodes. With both options, only that all-reduce is compressed, if there is one."""


class Hop(NamedTuple):
    """The bytes that one kind of collective takes out of each GPU and each node in a step."""

    from_gpu: float
    from_node: float = 0

    def seconds(self, network: float) -> float:
        return max(self.from_gpu / NVLINK, self.from_node / network)


def hops(gpus: int) -> dict[str, tuple[list[Hop], list[Hop]]]:
    """Returns each contender's hops in the backward pass, and those in the optimizer's step."""

    def ring(size: float) -> Hop:
        sent = size * (1 - 1 / gpus)
        return Hop(sent, sent if gpus > NODE else 0)

    def within(size: float) -> Hop:
        return Hop(size * (1 - 1 / NODE))

    def between(size: float) -> Hop:
        leaving = size * (1 - NODE / gpus)
        return Hop(leaving / NODE, leaving)

    def grouped(size: float) -> tuple[list[Hop], list[Hop]]:
        return [within(PLAIN), between(size), between(size)], [within(PLAIN)]

    if gpus > NODE:
        compressed = [within(PLAIN), between(COMPRESSED)], [between(COMPRESSED), within(COMPRESSED)]
    else:
        compressed = [within(COMPRESSED)], [within(COMPRESSED)]
    return {
        "DDP, stage 2": ([ring(PLAIN)], [ring(PLAIN)]),
        "compress": compressed,
        "shard_size=8": grouped(PLAIN),
        "both": grouped(COMPRESSED) if gpus > NODE else compressed,
    }


def seconds(gpus: int, network: float, overlapping: bool = False) -> dict[str, float]:
    """With `overlapping`, one bucket crosses the network while another travels within a node."""

    def duration(of: list[Hop]) -> float:
        together = [Hop(*map(sum, zip(*of, strict=True)))]
        return sum(hop.seconds(network) for hop in (together if overlapping else of))

    return {name: sum(map(duration, both)) for name, both in hops(gpus).items()}


def _times(overlapping: bool) -> str:
    cases = [("NVLink", NODE), *((name, gpus) for name in NETWORKS for gpus in (64, 512))]
    rows = [["network", "GPUs", *hops(NODE)]]
    for name, gpus in cases:
        times = seconds(gpus, NETWORKS[name], overlapping).values()
        rows.append([name, gpus, *(f"{time * 1e3:,.0f}" for time in times)])
    return format_table(rows)


def _bytes() -> str:
    rows = [["GPUs", *hops(NODE)]]
    for gpus in (16, 64, 512):
        sent = (sum(hop.from_node for hop in (*out, *back)) for out, back in hops(gpus).values())
        rows.append([gpus, *(f"{each / PARAMETERS:.2f}" for each in sent)])
    return format_table(rows)


def report() -> str:
    return (
        f"{ASSUMPTIONS}\n\nIf the hops within and between nodes run one after the other:\n"
        f"{_times(overlapping=False)}\n\nIf those of different buckets overlap fully:\n"
        f"{_times(overlapping=True)}\n\nBytes per parameter that leave each node:\n{_bytes()}"
    )
