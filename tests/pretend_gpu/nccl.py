"""NCCL's rules, over gloo. What would hang or return rubbish on real GPUs raises here.

Every collective is an all-gather of the inputs, from which each rank works out its own result.
"""

import os
import types
import zlib
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.pretend_gpu import races

_WITH_HEADER = 1 << 15  # bytes. Most of the tests' collectives then take one exchange.
_AVG = dist.ReduceOp.AVG.value
_REDUCTIONS = {
    _AVG: torch.add,
    dist.ReduceOp.SUM.value: torch.add,
    dist.ReduceOp.MAX.value: torch.fmax,  # NCCL's may drop a NaN
    dist.ReduceOp.MIN.value: torch.fmin,
}


class Connection(NamedTuple):
    """Buffers that NCCL allocates at their first use, outside torch's cache and for good."""

    communicator: int
    call: str
    link: tuple[str, int] | None
    """("to", rank) or ("from", rank) within the group. None is the communicator itself."""
    line: str | None
    in_backward: bool


class Communicator:
    def __init__(self, number, on_host, note_connection, store, rank, size, timeout):
        self.number, self.size, self.timeout = number, size, timeout
        self.members = range(size)
        """These are its ranks, as the whole job numbers them."""
        self.connections = []
        """It is empty until the first call, at which torch makes the real communicator."""
        self.calls = set()
        """The kinds of call that it has carried."""
        self._on_host, self._note_connection, self._rank = on_host, note_connection, rank
        self._gloo, self._device = self._connect(store), None

    def _connect(self, store):
        return dist.ProcessGroupGloo(store, self._rank, self.size, self.timeout)

    def note_first(self, name, detail):
        self.calls.add(name)
        in_backward = torch._C._current_graph_task_id() != -1
        where = races.running_line("shardq8/"), in_backward
        opened = {each.link for each in self.connections}
        for link in (None, *self._links(name, detail)):
            if link not in opened:
                self.connections.append(Connection(self.number, name, link, *where))
                self._note_connection(self.connections[-1])

    def _links(self, name, root):
        """These calls are sends and receives, each with a connection of its own."""
        peers = [rank for rank in range(self.size) if rank != self._rank]
        if name == "all_to_all":
            return [(way, peer) for peer in peers for way in ("to", "from")]
        if name in ("gather", "scatter") and root == self._rank:
            return [("from" if name == "gather" else "to", peer) for peer in peers]
        way = {"gather": "to", "scatter": "from", "send": "to", "recv": "from"}.get(name)
        return [(way, root)] if way else []

    def carry(self, name, outputs, inputs, detail):
        """`detail` is the root's or the peer's rank, or the reduction."""
        for tensor in (*outputs, *inputs):
            self._check(tensor)
        if name in ("send", "recv"):
            getattr(self._gloo, name)([self._flat(*outputs, *inputs)], detail, 0).wait()
            return
        each = (outputs if name == "scatter" else inputs)[:1]
        call = name, detail, [(one.numel(), one.dtype) for one in each]
        if not each:
            self._everyones(torch.empty(0, device="cpu"), call)
            return
        outputs, inputs = ([self._flat(one) for one in part] for part in (outputs, inputs))
        if name == "scatter" and not inputs:
            inputs = outputs * self.size
        rows = self._everyones(torch.cat(inputs), call)
        result = self._result(name, rows, detail) if outputs else rows[0, :0]
        for output, part in zip(outputs, result.split(list(map(len, outputs))), strict=False):
            output.copy_(part)

    def carry_unequal(self, output, input, output_sizes, input_sizes):
        """Does an all-to-all whose parts have these lengths. No lengths mean equal parts."""
        self._check(output)
        self._check(input)
        expected, sent = self._counts(output, output_sizes), self._counts(input, input_sizes)
        call = "all_to_all of unequal parts", input.dtype
        counts = self._everyones(torch.tensor([*expected, *sent], device="cpu"), call)
        expected, sent = counts.split(self.size, dim=1)
        if not torch.equal(expected, sent.t()):
            raise RuntimeError(f"The ranks send {sent.tolist()}, but expect {expected.tolist()}")
        padded = torch.zeros(int(sent.sum(1).max()), dtype=input.dtype, device="cpu")
        padded[: input.numel()] = self._flat(input)
        rows = zip(self._everyones(padded, call), sent.tolist(), strict=True)
        parts = [row[: sum(sizes)].split(sizes)[self._rank] for row, sizes in rows]
        self._flat(output).copy_(torch.cat(parts))

    def _counts(self, tensor, lengths):
        """Returns the elements of each rank's part."""
        lengths = lengths or [len(tensor) // self.size] * self.size
        if len(lengths) != self.size or sum(lengths) != len(tensor):
            raise RuntimeError("Split sizes doesn't match total dim 0 size")
        return [length * tensor.shape[1:].numel() for length in lengths]

    def _result(self, name, rows, detail):
        if name in ("all_gather", "gather"):
            return rows.flatten()
        if name == "all_to_all":
            return rows.view(self.size, self.size, -1)[:, self._rank].flatten()
        if name == "reduce":  # a sum, which only the root may read
            return rows.sum(0) if self._rank == detail else torch.full_like(rows[0], torch.nan)
        if name in ("broadcast", "scatter"):
            result = rows[detail]
        else:
            # NCCL scales floats before it adds them, by a factor that has their own dtype.
            scales_first = detail == _AVG and rows.is_floating_point()
            rows = rows * rows.new_tensor(1 / self.size) if scales_first else rows
            result = rows[0]
            for row in rows[1:]:
                result = _REDUCTIONS[detail](result, row)
            result = result / self.size if detail == _AVG and not scales_first else result
        return result.tensor_split(self.size)[self._rank] if "scatter" in name else result

    def _check(self, tensor):
        if not tensor.is_cuda:
            raise ValueError("Tensors must be CUDA and dense")
        if not tensor.is_contiguous(
            memory_format=torch._prims_common.suggest_memory_format(tensor)
        ):
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype == torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
        self._device = self._device or tensor.device
        if tensor.device != self._device:
            raise RuntimeError(
                f"This rank's communicator is on {self._device}. For {tensor.device} NCCL would "
                "make another, and wait for ranks that never join it."
            )

    def _everyones(self, flat, call):
        """A row for each rank, once it is clear that all are making the same call."""
        index = -1 - self._rank if self._device is None else self._device.index
        index += zlib.crc32(os.environ.get("NCCL_HOSTID", "").encode())
        header = torch.tensor([zlib.crc32(repr(call).encode()), index], device="cpu")
        content = flat.view(torch.uint8)
        head, tail = content[:_WITH_HEADER], content[_WITH_HEADER:]
        padding = head.new_empty(_WITH_HEADER - len(head))
        frames = self._gathered(torch.cat([header.view(torch.uint8), head, padding]))
        calls, devices = frames.view(torch.int64)[:, :2].t().tolist()
        if len(set(devices)) < self.size:
            raise RuntimeError(f"Duplicate GPU detected: the ranks are on the devices {devices}")
        if len(set(calls)) > 1:
            raise RuntimeError(f"The ranks made different calls. This one's is {call}")
        if not len(flat):
            return flat.new_empty(self.size, 0)
        heads = frames.narrow(1, header.nbytes, len(head))
        return torch.cat([heads, self._gathered(tail)], dim=1).view(flat.dtype)

    def _flat(self, tensor):
        """NCCL sees memory, not strides."""
        return self._on_host(tensor).as_strided((tensor.numel(),), (1,))

    def _gathered(self, content):
        rows = content.new_empty(self.size, len(content))
        if len(content):
            self._gloo._allgather_base(rows.view(-1), content).wait()
        return rows


class Echo(Communicator):
    """For a hollow device: the other ranks are taken to send what this one does."""

    def _connect(self, store):
        return None

    def _everyones(self, flat, call):
        return flat.expand(self.size, -1)

    def carry_unequal(self, output, input, output_sizes, input_sizes):
        self._flat(output).zero_()

    def _result(self, name, rows, detail):
        if name == "all_reduce":  # without a loop, which would count as host time
            return rows[0] * self.size if detail == dist.ReduceOp.SUM.value else rows[0]
        return super()._result(name, rows, detail)


def install(module, hollow, communicators, note_connection):
    class ProcessGroupNCCL(module.Nccl):
        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, options):
            number, timeout = len(communicators), options._timeout
            super().__init__(rank, size, number, timeout)
            kind = Echo if hollow else Communicator
            details = module.on_host, note_connection, store, rank, size, timeout
            communicators.append(kind(number, *details))
            communicators[-1].members = options.global_ranks_in_group or range(size)
            self.connect(communicators[-1])

        def _set_sequence_number_for_group(self):
            pass

    vars(dist.distributed_c10d).update(
        _NCCL_AVAILABLE=True,
        ProcessGroupNCCL=ProcessGroupNCCL,
        default_pg_nccl_timeout=timedelta(minutes=10),
    )
