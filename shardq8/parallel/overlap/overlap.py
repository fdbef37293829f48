"""The course of an overlapped step: send each bucket, guard its weights, and let the pass go on."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from shardq8._compat import compile_private, torch_private
from shardq8._log import log
from shardq8._text import printable
from shardq8.comm.group import Group
from shardq8.kernels.cuda import runtime
from shardq8.parallel.buckets import Bucket
from shardq8.parallel.overlap.arrivals import Arrival, OnHost, SideStream
from shardq8.parallel.overlap.buffers import SentBuffers
from shardq8.parallel.overlap.guards import Guards

_SHARED = "another tensor shares its memory, as one from an earlier state_dict() does"
_COMPILED = "a compiled function uses it. Compile each block by itself, with block.compile()"
_SUBCLASS = "it is of a class of its own, or TorchScript uses it"


class Overlap:
    def __init__(self, module: nn.Module, group: Group) -> None:
        self._module, self._group = module, group
        self._guards = Guards()
        self._sides: dict[torch.device, SideStream] = {}
        self._arrivals: list[Arrival] | None = None
        self._shared: list[Tensor] = []
        self._buffers: SentBuffers | None = None
        self._raisings_before_forward: int | None = None
        self._explained: set[str] = set()

    @property
    def is_sending(self) -> bool:
        return self._arrivals is not None

    def require_ready(self) -> None:
        if runtime.is_capturing():
            raise RuntimeError(
                "A CUDA graph cannot hold a step that ends before its weights have arrived. Call "
                "optimizer.step() outside the graph, or leave overlap_step out."
            )

    def wait(self, bucket: Bucket | None = None) -> None:
        """Finishes what earlier steps have sent, of one bucket or of all."""
        self._guards.lift(None if bucket is None else bucket.members.values())

    @contextlib.contextmanager
    def sending(
        self, buffers: Sequence[Tensor], name: Callable[[Tensor], str | None]
    ) -> Iterator[None]:
        """Surrounds a step. `buffers` are those that the next forward pass would broadcast."""
        # A step inside a forward pass, as in manual optimization, comes before they are final.
        if buffers and self._buffers is None and self._raisings_before_forward is None:
            self._buffers = SentBuffers(buffers, self._group)
        arrivals: list[Arrival] = []
        self._arrivals, self._shared = arrivals, []
        try:
            yield
            for side in self._sides.values():
                side.drain()
        except BaseException:
            for side in self._sides.values():
                side.abandon()
            raise
        finally:
            self._arrivals = None
        self._guard(arrivals, name)

    def send(self, bucket: Bucket) -> None:
        assert self._arrivals is not None
        params = list(bucket.members.values())
        if not (params and bucket.wires):
            return
        self._shared += filter(_is_shared, params)  # before we take views of them
        if (device := params[0].device).type == "cpu":
            self._arrivals.append(OnHost(bucket))
            return
        if device not in self._sides:
            self._sides[device] = SideStream(device)
        self._arrivals.append(self._sides[device].send(bucket))

    def _guard(self, arrivals: Sequence[Arrival], name: Callable[[Tensor], str | None]) -> None:
        """Waits now for the weights whose uses could not be seen, and guards the others."""
        compiled = self._guards.compiled_modules(self._module)
        covered = {id(param) for module in compiled for param in module.parameters()}
        scripts = (m for m in self._module.modules() if isinstance(m, torch.jit.ScriptModule))
        obstacles = {id(p): _SUBCLASS for module in scripts for p in module.parameters()}
        obstacles |= dict.fromkeys(map(id, self._shared), _SHARED)
        guarded, self._shared = [], []
        for arrival in arrivals:
            for param in arrival.params:
                obstacle = obstacles.get(id(param))
                if type(param) is not nn.Parameter:
                    obstacle = _SUBCLASS
                elif compile_private.was_traced(param) and id(param) not in covered:
                    obstacle = _COMPILED
                if obstacle:
                    self._explain(name(param), obstacle)
                    arrival.finish()
                    break
            else:
                guarded.append(arrival)
        if guarded:
            self._guards.raise_over(guarded, self._module, compiled)

    def _explain(self, name: str | None, obstacle: str) -> None:
        if obstacle not in self._explained and self._group.rank == 0:
            self._explained.add(obstacle)
            log.info(printable(f"shardq8 waits for {name!r} inside step(), since {obstacle}."))

    def before_forward(self, buffers: Callable[[], Sequence[Tensor]]) -> bool:
        """Returns whether the buffers have rank 0's values already."""
        sent, self._buffers = self._buffers, None
        is_delivered = sent is not None and sent.deliver(buffers())
        self._guards.is_in_forward = True
        self._raisings_before_forward = self._guards.raisings
        if not torch.is_grad_enabled():  # torch's fused inference layers turn down a subclass
            self.wait()
        return is_delivered

    @torch_private.eager
    def after_forward(self) -> None:
        before, self._raisings_before_forward = self._raisings_before_forward, None
        self._guards.is_in_forward = False
        if before == self._guards.raisings:  # otherwise a step inside this pass has raised them
            self.wait()


def _is_shared(param: Tensor) -> bool:
    """A storage object that the user has kept shows only in Python's count of references."""
    is_kept = _references_to_storage(param) > _references_to_a_new_storage()
    return is_kept or torch_private.shares_memory(param)


def _references_to_storage(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


@functools.cache
def _references_to_a_new_storage() -> int:
    return _references_to_storage(torch.empty(1, device="cpu"))
