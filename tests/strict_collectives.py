"""A double of the collectives that allows only what NCCL allows.

gloo forgives reading a result early, reusing an input, and sometimes a different order of calls.
Here an asynchronous collective poisons its output, does nothing until `wait()`, and then fails if
its input has changed. Every call first checks that all ranks are making the same one.
"""

import contextlib
import zlib
from unittest import mock

import torch
import torch.distributed as dist

from shardq8.comm.group import Group

_TWO_BUFFERS = (
    "all_gather_single",
    "all_gather_into_tensor",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "all_to_all_single",
)
_ONE_BUFFER = ("all_reduce", "broadcast")


class _Deferred:
    def __init__(self, collective, output, source, options, unfinished):
        self.collective, self.options, self.unfinished = collective, options, unfinished
        self.output, self.source = output, source
        self.sent = source.clone()
        output.view(torch.uint8).fill_(0xFF)  # NaN in every float format
        if source.untyped_storage().data_ptr() == output.untyped_storage().data_ptr():
            own = output.chunk(dist.get_world_size(options.get("group")))
            own = own[dist.get_rank(options.get("group"))]
            assert own.data_ptr() == source.data_ptr(), "in place, the input is this rank's part"
            source.copy_(self.sent)
        self.poisoned = output.view(torch.uint8).clone()
        unfinished.append(self)

    def wait(self):
        assert self.unfinished.pop(0) is self, "collectives were awaited out of order"
        same = torch.equal(self.source.view(torch.uint8), self.sent.view(torch.uint8))
        assert same, "an input changed while its collective was in flight"
        assert self.output.view(torch.uint8).equal(self.poisoned), "an output was written too early"
        self.collective(self.output, self.sent, **self.options)


@contextlib.contextmanager
def strict_collectives():
    referee = dist.new_group(backend="gloo")
    unfinished, all_reduce = [], dist.all_reduce

    def require_same_call(name, tensors, group):
        assert all(tensor.is_contiguous() for tensor in tensors), f"{name} needs dense tensors"
        assert all(tensor.dtype != torch.int16 for tensor in tensors), "NCCL has no int16"
        if group not in (None, dist.group.WORLD):
            return
        own = name, [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        checksum = zlib.crc32(repr(own).encode())
        bounds = torch.tensor([checksum, -checksum], device="cpu")
        all_reduce(bounds, dist.ReduceOp.MAX, referee)
        assert bounds[0] == -bounds[1], f"the ranks made different calls. This one's is {own}"

    def two_buffers(name, collective):
        def double(output, source, *, async_op=False, **options):
            require_same_call(name, (output, source), options.get("group"))
            if not async_op:
                return collective(output, source, **options)
            return _Deferred(collective, output, source, options, unfinished)

        return double

    def one_buffer(name, collective):
        def double(tensor, *args, **options):
            require_same_call(name, (tensor,), options.get("group"))
            return collective(tensor, *args, **options)

        return double

    doubles = {n: two_buffers(n, getattr(dist, n)) for n in _TWO_BUFFERS if hasattr(dist, n)}
    doubles |= {name: one_buffer(name, getattr(dist, name)) for name in _ONE_BUFFER}
    as_on_nccl = mock.patch.object(Group, "reduces_natively", return_value=True)
    with mock.patch.multiple(dist, **doubles), as_on_nccl:
        yield
    assert not unfinished, "a collective was never awaited"
