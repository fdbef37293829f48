"""NCCL's rules, over gloo. What would hang or return rubbish on real GPUs raises here.

Every collective is an all-gather of the inputs, from which each rank works out its own result.
"""

import types
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

_WITH_HEADER = 1 << 15  # bytes. Most of the tests' collectives then take one exchange.
_AVG = dist.ReduceOp.AVG.value
_REDUCTIONS = {
    _AVG: torch.add,
    dist.ReduceOp.SUM.value: torch.add,
    dist.ReduceOp.MAX.value: torch.fmax,  # NCCL's may drop a NaN
    dist.ReduceOp.MIN.value: torch.fmin,
}


class Communicator:
    def __init__(self, on_host, store, rank, size, timeout):
        self._on_host, self._rank, self._size = on_host, rank, size
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._device = None

    def carry(self, name, outputs, inputs, detail):
        """`detail` is the root's rank, or the reduction."""
        for tensor in (*outputs, *inputs):
            self._check(tensor)
        each = (outputs if name == "scatter" else inputs)[:1]
        call = name, detail, [(one.numel(), one.dtype) for one in each]
        if not each:
            self._everyones(torch.empty(0, device="cpu"), call)
            return
        outputs, inputs = ([self._flat(one) for one in part] for part in (outputs, inputs))
        if name == "scatter" and not inputs:
            inputs = outputs * self._size
        rows = self._everyones(torch.cat(inputs), call)
        result = self._result(name, rows, detail) if outputs else rows[0, :0]
        for output, part in zip(outputs, result.split(list(map(len, outputs))), strict=False):
            output.copy_(part)

    def _result(self, name, rows, detail):
        if name in ("all_gather", "gather"):
            return rows.flatten()
        if name == "all_to_all":
            return rows.view(self._size, self._size, -1)[:, self._rank].flatten()
        if name == "reduce":  # a sum, which only the root may read
            return rows.sum(0) if self._rank == detail else torch.full_like(rows[0], torch.nan)
        if name in ("broadcast", "scatter"):
            result = rows[detail]
        else:
            result = rows[0]
            for row in rows[1:]:
                result = _REDUCTIONS[detail](result, row)
            result = result / self._size if detail == _AVG else result
        return result.tensor_split(self._size)[self._rank] if "scatter" in name else result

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
        header = torch.tensor([zlib.crc32(repr(call).encode()), index], device="cpu")
        content = flat.view(torch.uint8)
        head, tail = content[:_WITH_HEADER], content[_WITH_HEADER:]
        padding = head.new_empty(_WITH_HEADER - len(head))
        frames = self._gathered(torch.cat([header.view(torch.uint8), head, padding]))
        calls, devices = frames.view(torch.int64)[:, :2].t().tolist()
        if len(set(devices)) < self._size:
            raise RuntimeError(f"Duplicate GPU detected: the ranks are on the devices {devices}")
        if len(set(calls)) > 1:
            raise RuntimeError(f"The ranks made different calls. This one's is {call}")
        if not len(flat):
            return flat.new_empty(self._size, 0)
        heads = frames.narrow(1, header.nbytes, len(head))
        return torch.cat([heads, self._gathered(tail)], dim=1).view(flat.dtype)

    def _flat(self, tensor):
        """NCCL sees memory, not strides."""
        return self._on_host(tensor).as_strided((tensor.numel(),), (1,))

    def _gathered(self, content):
        rows = content.new_empty(self._size, len(content))
        if len(content):
            self._gloo._allgather_base(rows.view(-1), content).wait()
        return rows


class Echo(Communicator):
    """For a hollow device: the other ranks are taken to send what this one does."""

    def __init__(self, on_host, store, rank, size, timeout):
        self._on_host, self._rank, self._size, self._device = on_host, rank, size, None

    def _everyones(self, flat, call):
        return flat.expand(self._size, -1)

    def _result(self, name, rows, detail):
        if name == "all_reduce":  # without a loop, which would count as host time
            return rows[0] * self._size if detail == dist.ReduceOp.SUM.value else rows[0]
        return super()._result(name, rows, detail)


def install(module, hollow):
    class ProcessGroupNCCL(module.Nccl):
        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, options):
            super().__init__(rank, size)
            kind = Echo if hollow else Communicator
            self.connect(kind(module.on_host, store, rank, size, options._timeout).carry)

        def _set_sequence_number_for_group(self):
            pass

    vars(dist.distributed_c10d).update(
        _NCCL_AVAILABLE=True,
        ProcessGroupNCCL=ProcessGroupNCCL,
        default_pg_nccl_timeout=timedelta(minutes=10),
    )
