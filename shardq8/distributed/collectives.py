"""Every collective that shardq8 issues. Without torch.distributed, a process is a group of one."""

import atexit
import functools
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8 import _rowmajor

_STAGING_BYTES = 1 << 24
_TAG = 0x5138  # keeps our messages apart from the user's

Messages = Sequence[tuple[Tensor, int]]

Pending = Callable[[], Tensor]
"""Waits for a collective and returns its result. It keeps the buffers alive until then."""


_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def require_initialized_if_launched() -> None:
    if not is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError(
            f"This is one of {os.environ['WORLD_SIZE']} processes, which are not connected. "
            "Call torch.distributed.init_process_group() first."
        )


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """Its threads abort the process if they free a collective's tensors while Python shuts down."""
    atexit.register(time.sleep, 0.2)


class Group:
    def __init__(self, process_group: dist.ProcessGroup | None = None, alone: bool = False) -> None:
        self.handle = process_group
        self.rank, self.size = 0, 1
        if is_initialized() and not alone:
            self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        if self.rank < 0:
            raise ValueError("This process is not a member of process_group.")
        if "gloo" in self._backends.values():
            _let_gloo_finish_at_exit()

    @functools.cached_property
    def _backends(self) -> dict[str, str]:
        if self.size == 1:
            return {"cpu": "none"}
        pairs = (pair.split(":") for pair in dist.get_backend_config(self.handle).split(","))
        return dict(pairs)

    @property
    def device(self) -> torch.device:
        """Where to put a tensor that only has to travel."""
        if "cpu" in self._backends:
            return torch.device("cpu")
        return torch.device(next(iter(self._backends)), torch.accelerator.current_device_index())

    def for_another_thread(self) -> "Group":
        """The same ranks over gloo. Two threads cannot share one order of collectives."""
        if self.size == 1:
            return self
        main = self.handle or dist.group.WORLD
        assert main is not None
        if main not in _side_groups:
            ranks = dist.get_process_group_ranks(main)
            partial = len(ranks) < dist.get_world_size()  # the others are not here to take part
            _side_groups[main] = dist.new_group(
                ranks, backend="gloo", use_local_synchronization=partial
            )
        return Group(_side_groups[main])

    def reduces_natively(self, device: torch.device) -> bool:
        """gloo's reduce-scatter moves as many bytes as its all-reduce: twice what is needed."""
        return self._backends.get(device.type) != "gloo"

    def all_gather(self, lane: Tensor) -> Pending:
        """Every rank's lane, as rows."""
        rows = lane.new_empty(self.size, lane.numel())
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        work = gather(rows.view(-1), lane, group=self.handle, async_op=True)
        return functools.partial(_finish, work, lambda: rows, lane)

    def reduce_scatter(self, rows: Tensor) -> Pending:
        """The sum over all ranks of the row that has this rank's number."""
        if self.size == 1:
            return lambda: rows[0]
        if self.reduces_natively(rows.device):
            lane = rows.new_empty(rows.shape[1])
            reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            work = reduce(lane, rows.view(-1), group=self.handle, async_op=True)
            return functools.partial(_finish, work, lambda: lane, rows)
        received = torch.empty_like(rows)
        work = dist.all_to_all_single(received, rows, group=self.handle, async_op=True)
        return functools.partial(_finish, work, lambda: torch.sum(received, 0, out=rows[0]), rows)

    @property
    def peers(self) -> list[int]:
        """Starting with the next, so that not every rank turns to rank 0 first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def exchange(self, sends: Messages, receives: Messages) -> Callable[[], None]:
        """Starts sending and receiving over gloo, and returns the way to wait for it."""
        options: dict[str, Any] = {"group": self.handle, "tag": _TAG}
        works: list[Any] = [dist.irecv(t, group_src=peer, **options) for t, peer in receives]
        works += [dist.isend(t, group_dst=peer, **options) for t, peer in sends]

        def wait() -> None:
            for work in works:
                work.wait()

        return wait

    def all_reduce(self, tensor: Tensor, op: str = "SUM") -> None:
        if self.size > 1:
            moved = tensor if tensor.device.type in self._backends else tensor.to(self.device)
            dist.all_reduce(moved, getattr(dist.ReduceOp, op), group=self.handle)
            tensor.copy_(moved)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Of a contiguous tensor of any dtype, on any device."""
        if self.size > 1:
            for part in self._staged(tensor, incoming=self.rank != source):
                dist.broadcast(part, group=self.handle, group_src=source)

    def send(self, tensor: Tensor, destination: int) -> None:
        for part in self._staged(tensor, incoming=False, to=self.device):
            dist.send(part, group=self.handle, group_dst=destination)

    def receive(self, tensor: Tensor, source: int) -> None:
        for part in self._staged(tensor, incoming=True, to=self.device):
            dist.recv(part, group=self.handle, group_src=source)

    def _staged(
        self, tensor: Tensor, incoming: bool, to: torch.device | None = None
    ) -> Iterator[Tensor]:
        """As bytes, which every backend takes, a bounded number at a time."""
        if not tensor.numel():
            return
        to = to or (tensor.device if tensor.device.type in self._backends else self.device)
        content = tensor.detach().view(-1).view(torch.uint8)
        for start, stop in _rowmajor.spans(0, content.numel(), _STAGING_BYTES):
            moved = content[start:stop].to(to)
            yield moved
            if incoming:
                content[start:stop] = moved

    def everyones(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.handle, group_dst=0)
        return values

    def rank_zeros(self, value: Any) -> Any:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.handle, group_src=0)
        return values[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body, which must hold no collective, raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.report(error)
            raise
        for rank, error_there in enumerate(self.everyones(None)):
            if error_there is not None:
                error_there.add_note(f"This happened on rank {rank}.")
                raise error_there

    def report(self, error: BaseException) -> None:
        """Tells the ranks that are waiting at the end of `together`."""
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(f"{type(error).__name__}: {error}")
        try:
            self.everyones(portable)
        except RuntimeError as lost:  # a dead peer must not hide the real error
            error.add_note(f"The other ranks could not be told: {lost}")


def _finish(work: Any, result: Pending, _input: Tensor) -> Tensor:
    work.wait()
    return result()
