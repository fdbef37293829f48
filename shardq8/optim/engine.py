from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from shardq8.codecs import Codec
from shardq8.optim.placement import dtensor
from shardq8.optim.placement.base import Placement


class Engine:
    """Places an optimizer's parameters. This one leaves each as it came: whole, or a DTensor.

    shardq8.parallel overrides it, so that the optimizers know nothing of ranks.
    """

    ranks = 1
    """That hold one copy of the state between them."""
    replica, replicas = 0, 1
    """Which copy this process has a part of, and how many there are."""

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        """Given all of an optimizer's parameters, finds places for the new ones.

        With `undivided`, as for Muon, each has a single owner.
        """

    def placement(self, param: Tensor, undivided: bool) -> Placement:
        return (
            dtensor.LocalShard.of(param)
            if dtensor.is_dtensor(param)
            else Placement(0, param.numel())
        )

    def copies_of(self, param: Tensor) -> tuple[int, int]:
        """Returns which copy of the parameter's state this process has a part of, and how many."""
        return self.replica, self.replicas

    def name(self, param: Tensor) -> str | None:
        return None

    def require_ready(self) -> None:
        """Raises if no step can be taken now."""

    def require_unstepped_gradients(self) -> None:
        """Raises if gradients are gone before anyone could clip them."""

    def is_stepped(self, param: Tensor) -> bool:
        """Whether the backward pass has left `step` nothing to do for it."""
        return False

    def step(self, buckets: Iterable[int], update: Callable[[int], None]) -> None:
        """Updates each bucket once, and makes every process see its new weights."""
        update(0)
