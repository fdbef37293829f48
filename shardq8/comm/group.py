"""Every collective that shardq8 issues. Without torch.distributed, a process is a group of one."""

import atexit
import functools
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardq8._compat import c10d_private
from shardq8.comm import meeting
from shardq8.errors import LoneCallError

_STAGING_BYTES = 1 << 24
_LEAST_MESSAGE_BYTES = 1 << 16
_TAG = 0x5138  # keeps our messages apart from the user's

Messages = Sequence[tuple[Tensor, int]]


@dataclass(slots=True)
class Pending:
    """A collective that has been issued. It keeps its buffers alive until it has been awaited."""

    works: Sequence[Any]
    output: Any = None
    input: object = None
    then: Callable[[Tensor], Tensor] | None = None
    """Turns the output into the result."""

    def wait(self) -> Tensor:
        """On a GPU, only the current stream waits."""
        for work in self.works:
            work.wait()
        self.works, self.input = (), None
        return self.then(self.output) if self.then else self.output


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def require_initialized_if_launched() -> None:
    if not is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError(
            f"This is one of {os.environ['WORLD_SIZE']} processes, which are not connected. "
            "Call torch.distributed.init_process_group() first."
        )


def answer_meetings() -> None:
    """From now on, a rank that waits for this one in vain is told so."""
    if is_initialized() and dist.get_world_size() > 1:
        meeting.venue_of(dist.group.WORLD)


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """gloo's threads abort the process if they free a tensor while Python shuts down."""
    atexit.register(time.sleep, 0.2)


def device_of(module: object) -> torch.device | None:
    """The accelerator that holds a module, if one does."""
    params = module.parameters() if isinstance(module, nn.Module) else ()
    return next((param.device for param in params if not (param.is_cpu or param.is_meta)), None)


class Group:
    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        alone: bool = False,
        home: torch.device | None = None,
        meets: bool = True,
    ) -> None:
        """`home` is the parameters' device, which need not be torch's current one.

        A group that another thread uses must have `meets=False`.
        """
        self.handle, self._home = process_group, home
        self.rank, self.size = 0, 1
        if is_initialized() and not alone:
            self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        if self.rank < 0:
            raise ValueError("This process is not a member of process_group.")
        if "gloo" in self._backends.values():
            _let_gloo_finish_at_exit()
        if self.size > 1 and meets:
            meeting.venue_of(process_group or dist.group.WORLD)  # from now on this rank answers

    def meet(self, call: str, note: str = "", way_out: str = "") -> list[str]:
        """Waits on the host until every rank has made `call`, and returns the note of each.

        It raises LoneCallError, with `way_out` as its advice, once another rank makes a different
        call, goes on to a collective or exits. The ranks can go on training after that.
        """
        venue = meeting.venue_of(self.handle or dist.group.WORLD) if self.size > 1 else None
        try:
            return venue.meet(call, note) if venue else [note] * self.size
        except LoneCallError as error:
            raise LoneCallError(error.call, error.rank, error.others, way_out) from error.__cause__

    def over(self, process_group: dist.ProcessGroup | None, alone: bool = False) -> "Group":
        """Returns a group of other ranks, for parameters on the same device."""
        return Group(process_group, alone, self._home)

    @functools.cached_property
    def _backends(self) -> dict[str, str]:
        if self.size == 1:
            return {"cpu": "none"}
        return c10d_private.backends(self.handle)

    @property
    def transport(self) -> str:
        """The name of the back end that carries the parameters."""
        return self._backends[self.accelerator.type]

    @property
    def device(self) -> torch.device:
        """Where to put a tensor that only has to travel."""
        if "cpu" in self._backends:
            return torch.device("cpu")
        if self._home is not None and self._home.type in self._backends:
            return self._home
        return torch.device(next(iter(self._backends)), torch.accelerator.current_device_index())

    @property
    def accelerator(self) -> torch.device:
        """Where the parameters travel. With gloo beside NCCL, `device` is the host instead."""
        if self._home is not None and self._home.type in self._backends:
            return self._home
        return self.device

    def reduces_natively(self, device: torch.device) -> bool:
        """gloo's reduce-scatter moves as many bytes as its all-reduce: twice what is needed."""
        return self._backends.get(device.type) != "gloo"

    def all_gather_into(self, lanes: Tensor, own: Tensor, duplex: bool = False) -> Pending:
        """Fills a flat tensor with every rank's lane. `own` may be this rank's part of it."""
        if duplex and self._is_half_duplex(lanes):
            return self._swap([own] * self.size, lanes)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        work = gather(lanes, own, group=self.handle, async_op=True)
        return Pending([work], lanes, own)

    def reduce_scatter(self, lanes: Tensor) -> Pending:
        """Takes a flat tensor with a lane per rank, and sums this rank's lane over all ranks."""
        if self.size == 1:
            return Pending([], lanes, then=Tensor.clone)
        if self.reduces_natively(lanes.device):
            own = lanes.new_empty(lanes.numel() // self.size)
            reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            work = reduce(own, lanes, group=self.handle, async_op=True)
            return Pending([work], own, lanes)
        pending = self.all_to_all(lanes)
        pending.then = lambda received: received.view(self.size, -1).sum(0)
        return pending

    def all_gather_each(self, wholes: Sequence[Tensor], own: Sequence[Tensor]) -> Pending:
        """Does `all_gather_into` for several tensors of one dtype, in one of NCCL's launches."""
        work = c10d_private.all_gather_each(self.handle or dist.group.WORLD, wholes, own)
        return Pending([work], input=(wholes, own))

    def reduce_scatter_each(
        self, own: Sequence[Tensor], wholes: Sequence[Tensor], op: str
    ) -> Pending:
        """Reduces this rank's part of each tensor into `own`, in one of NCCL's launches."""
        work = c10d_private.reduce_scatter_each(self.handle or dist.group.WORLD, own, wholes, op)
        return Pending([work], input=wholes)

    def averages_safely(self, dtype: torch.dtype) -> bool:
        """Whether NCCL's "AVG" is as good as dividing first.

        It multiplies each input by 1/size in the tensor's own dtype, where 16 bits hold that number
        exactly only for a power of two. Its manual does not promise that order, which fp16 needs.
        """
        return dtype == torch.float32 or (dtype == torch.bfloat16 and self.size.bit_count() == 1)

    def all_to_all(self, lanes: Tensor, duplex: bool = False) -> Pending:
        """Takes a flat tensor with a lane per rank, and gives every rank's lane for this one."""
        received = torch.empty_like(lanes)
        if duplex and self._is_half_duplex(lanes):
            return self._swap(lanes.tensor_split(self.size), received)
        work = dist.all_to_all_single(received, lanes, group=self.handle, async_op=True)
        return Pending([work], received, lanes)

    def _is_half_duplex(self, tensor: Tensor) -> bool:
        """gloo's collectives ask for data after they send, so a link runs one way at a time."""
        return tensor.is_cpu and not self.reduces_natively(tensor.device)

    def _swap(self, outgoing: Sequence[Tensor], lanes: Tensor) -> Pending:
        """Sends each rank its tensor, and fills each lane with what that rank sends."""
        incoming = lanes.tensor_split(self.size)
        sends, receives = ([(each[p], p) for p in self.peers] for each in (outgoing, incoming))
        incoming[self.rank].copy_(outgoing[self.rank])
        return Pending(self.exchange(sends, receives).works, lanes)

    def start_sum(self, tensor: Tensor, owner: int | None) -> Pending:
        """Sums a tensor in place, on `owner` or with None on all ranks."""
        if self.size == 1:
            return Pending([], tensor)
        options: dict[str, Any] = {"group": self.handle, "async_op": True}
        if owner is None:
            work = dist.all_reduce(tensor, **options)
        else:
            work = dist.reduce(tensor, group_dst=owner, **options)
        return Pending([work], tensor)

    def start_broadcast(self, tensor: Tensor, owner: int) -> Pending:
        work = dist.broadcast(tensor, group=self.handle, async_op=True, group_src=owner)
        return Pending([work], tensor)

    @property
    def peers(self) -> list[int]:
        """The other ranks, from the next one on, so that not all turn to rank 0 first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def exchange(self, sends: Messages, receives: Messages) -> Pending:
        """Starts sending and receiving over gloo. Each message is a tensor and a peer."""
        options: dict[str, Any] = {"group": self.handle, "tag": _TAG}
        works: list[Any] = [dist.irecv(t, group_src=peer, **options) for t, peer in receives]
        works += [dist.isend(t, group_dst=peer, **options) for t, peer in sends]
        return Pending(works)

    def all_reduce(self, tensor: Tensor, op: str = "SUM") -> None:
        if self.size > 1:
            moved = self._within_reach(tensor)
            dist.all_reduce(moved, getattr(dist.ReduceOp, op), group=self.handle)
            tensor.copy_(moved)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Sends a contiguous tensor on any device as bytes, a bounded number at a time."""
        if self.size == 1 or not tensor.numel():
            return
        for part in _as_bytes(tensor).split(_STAGING_BYTES):
            moved = self._within_reach(part)
            dist.broadcast(moved, group=self.handle, group_src=source)
            if self.rank != source:
                part.copy_(moved)

    def gather(
        self, own: Sequence[Tensor], targets: Sequence[Sequence[Tensor]], most_bytes: int
    ) -> None:
        """Copies each rank's `own` tensors into rank 0's `targets[rank]`, which are on the host.

        All are flat. They travel packed end to end, and no rank has more than `most_bytes` of them.

        NCCL's own gather would connect rank 0 to every other rank, and keep that memory for good.
        An all-gather takes the connections that are open, and brings rank 0 as many bytes.
        """
        width = min(max(_STAGING_BYTES // self.size, _LEAST_MESSAGE_BYTES), max(most_bytes, 1))
        lane = torch.empty(width, dtype=torch.uint8, device=self.device)
        rows = lane.new_empty(0 if self.rank and lane.is_cpu else self.size, width)
        sending, filling = _windows(own, width), [_windows(each, width) for each in targets]
        for _ in range(0, most_bytes, width):
            for column, piece in next(sending, ()):
                lane[column : column + len(piece)] = piece
            if lane.is_cpu:
                dist.gather(lane, list(rows) or None, group=self.handle, group_dst=0)
            else:
                self.all_gather_into(rows.view(-1), lane).wait()
            for row, windows in zip(() if self.rank else rows.cpu(), filling, strict=True):
                for column, piece in next(windows, ()):
                    piece.copy_(row[column : column + len(piece)])

    def _within_reach(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device.type in self._backends else tensor.to(self.device)

    def _objects_at_home(self) -> AbstractContextManager[None]:
        """torch sends objects through the current device."""
        return torch.accelerator.device_index(self.device.index)

    def everyones(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with self._objects_at_home():
                dist.all_gather_object(values, value, group=self.handle)
        return values

    def collect(self, value: Any) -> list[Any]:
        """Returns every rank's value on rank 0, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = self.everyones(len(own))
        buffers = [] if self.rank else [bytearray(size) for size in sizes]
        targets = [[torch.frombuffer(each, dtype=torch.uint8)] for each in buffers]
        self.gather([own], targets, max(sizes))
        return list(map(pickle.loads, buffers))

    def rank_zeros(self, value: Any) -> Any:
        return self._value_of(0, value)

    def _value_of(self, source: int, value: Any) -> Any:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, None, self.handle, self.device, source)
        return values[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body, which must hold no collective, raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.report(error)
            raise
        if (error_there := self._first_error(None)) is not None:
            try:
                raise error_there
            finally:
                del error_there  # or its traceback would keep the callers' tensors in a cycle

    def report(self, error: BaseException) -> None:
        """Tells the ranks that are waiting at the end of `together`."""
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(f"{type(error).__name__}: {error}")
        portable.add_note(f"This happened on rank {self.rank}.")
        try:
            self._first_error(portable)
        except RuntimeError as lost:  # a dead peer must not hide the real error
            error.add_note(f"The other ranks could not be told: {lost}")

    def _first_error(self, own: BaseException | None) -> BaseException | None:
        """Returns the error of the lowest rank that has one. If none has, one number travels."""
        if self.size == 1:
            return own
        first = torch.full((), self.size if own is None else self.rank, device=self.device)
        self.all_reduce(first, "MIN")
        return self._value_of(rank, own) if (rank := int(first)) < self.size else None


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def _windows(tensors: Sequence[Tensor], width: int) -> Iterator[list[tuple[int, Tensor]]]:
    """Cuts their bytes into runs of `width`. A run is a list of views, each with its offset."""
    window: list[tuple[int, Tensor]] = []
    filled = 0
    for rest in (_as_bytes(tensor) for tensor in tensors if tensor.numel()):
        while len(rest):
            piece, rest = rest[: width - filled], rest[width - filled :]
            window.append((filled, piece))
            if (filled := filled + len(piece)) == width:
                yield window
                window, filled = [], 0
    yield window
