"""Stage 2: as stage 1, but a rank keeps only its own part of each gradient."""

from dataclasses import dataclass

from torch import Tensor, nn

from shardq8.comm.group import Group
from shardq8.distributed.buckets import Bucket
from shardq8.distributed.layout import LaneLayout
from shardq8.distributed.reducer import Reducer
from shardq8.distributed.sharded_grad import ShardedGrad, unreduced_error
from shardq8.placement.base import Placement


@dataclass(frozen=True)
class _WithItsGradient(Placement):
    name: str | None = None
    is_direct = False

    def local_grad(self, param: Tensor, grad: Tensor) -> Tensor:
        if not isinstance(grad, ShardedGrad) or grad.share.unreduced is not None:
            error = unreduced_error()
            error.add_note(f"It is the gradient of parameter {self.name!r}.")
            raise error
        return grad.share.values

    def grad_shape(self, param: Tensor) -> tuple[int, ...]:
        return (self.stop - self.start,)


class GradientLayout(LaneLayout):
    stage = 2

    def __init__(self, module: nn.Module, group: Group, bucket_bytes: int) -> None:
        super().__init__(module, group, bucket_bytes)
        self.reducer = Reducer(group)

    def before_forward(self) -> None:
        """Parameters may have been added to an optimizer, or unfrozen, since the last pass."""
        self.reducer.abandon_failed_pass()
        for core in list(self.cores):
            core.admit()
        # Those that no optimizer steps are reduced too, or norms would differ from rank to rank.
        if spare := [p for p in self._names if p.requires_grad and p not in self.places]:
            self._place(dict.fromkeys(spare))

    def placement(self, param: Tensor) -> Placement:
        lane, owners = super().placement(param), self._owners
        return _WithItsGradient(
            lane.start, lane.stop, owners, owners, lane.bucket, self.name(param)
        )

    def require_ready(self) -> None:
        self.reducer.require_idle()

    def stop(self) -> None:
        self.reducer.stop()

    def _add(self, bucket: Bucket) -> None:
        super()._add(bucket)
        self.reducer.watch(bucket, self._names)

    def _remove(self, param: Tensor) -> None:
        self.reducer.forget(param)
        super()._remove(param)
