"""What torch keeps private about its process groups."""

import functools
import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8._compat.torch_private import needed_for

_for_meetings = needed_for("noticing a call on one rank")


def backends(process_group: Any) -> dict[str, str]:
    """Gives the name of the back end for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(process_group).split(","))


def timeout(process_group: Any) -> timedelta:
    """Gives the time-out that the group was made with, or torch's default if it keeps none."""
    for device_type in backends(process_group):
        try:
            return process_group._get_backend(torch.device(device_type)).options._timeout
        except (RuntimeError, AttributeError):  # as under MPI
            continue
    return dist.default_pg_timeout


def all_gather_each(process_group: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
    return process_group.allgather_into_tensor_coalesced(outputs, inputs, _asynchronous(None))


def reduce_scatter_each(
    process_group: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: str
) -> Any:
    return process_group.reduce_scatter_tensor_coalesced(outputs, inputs, _asynchronous(op))


@functools.cache
@needed_for("sharding on GPUs")
def _asynchronous(op: str | None) -> Any:
    """Returns the options for a reduce-scatter with this reduction, or else an all-gather."""
    c10d = torch._C._distributed_c10d
    options: Any = c10d.ReduceScatterOptions() if op else c10d.AllgatherOptions()
    options.asyncOp = True
    if op:
        options.reduceOp = getattr(dist.ReduceOp, op)
    return options


@_for_meetings
def is_destroyed(process_group: Any) -> bool:
    return process_group not in dist.distributed_c10d._world.pg_map


@_for_meetings
def operations_issued(process_group: Any, device_type: str) -> int:
    """NCCL counts its collectives. gloo may count sends and receives too."""
    return process_group._get_backend(torch.device(device_type))._get_sequence_number_for_group()


@_for_meetings
def gloo_collectives_issued() -> dict[str, int]:
    """Counts them by the group's name, from the flight recorder. It takes some milliseconds."""
    record = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))  # type: ignore[attr-defined]
    return {
        entry["process_group"][0]: entry["collective_seq_id"]
        for entry in record.get("entries", ())
        if entry["profiling_name"].startswith("gloo:") and not entry["is_p2p"]
    }
