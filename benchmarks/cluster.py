"""Computes, from bytes and bandwidths alone, how long a step's communication takes on H100s."""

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
- compress sends each gradient straight to its owner, so all 8 GPUs of a node send theirs over
  its link. The updates return by a ring.
- shard_size=8 reduces and gathers plain data within a node, and all-reduces an eighth from each
  GPU between nodes. With both options, only that all-reduce is compressed, if there is one."""


def seconds(gpus: int, network: float) -> dict[str, float]:
    def collective(from_gpu: float, from_node: float) -> float:
        return max(from_gpu / NVLINK, from_node / network if gpus > NODE else 0)

    def ring(size: float) -> float:
        """A reduce-scatter or an all-gather over all GPUs."""
        sent = size * (1 - 1 / gpus)
        return collective(sent, sent)

    def grouped(size: float) -> float:
        within = collective(PLAIN * (1 - 1 / NODE), 0)
        leaving = size * (1 - NODE / gpus)
        return 2 * (within + collective(leaving / NODE, leaving))

    to_owners = collective(COMPRESSED * (1 - 1 / gpus), NODE * COMPRESSED * (1 - NODE / gpus))
    compressed = to_owners + ring(COMPRESSED)
    return {
        "DDP, stage 2": 2 * ring(PLAIN),
        "compress": compressed,
        "shard_size=8": grouped(PLAIN),
        "both": grouped(COMPRESSED) if gpus > NODE else compressed,
    }


def report() -> str:
    cases = [("NVLink", NODE), *((name, gpus) for name in NETWORKS for gpus in (64, 512))]
    rows = [["network", "GPUs", *seconds(NODE, NVLINK)]]
    for name, gpus in cases:
        times = seconds(gpus, NETWORKS[name]).values()
        rows.append([name, gpus, *(f"{time * 1e3:,.0f}" for time in times)])
    return f"{ASSUMPTIONS}\n{format_table(rows)}"
