"""The step path, and what an optimizer asks of whatever shards it."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from shardq8.codecs import Codec
from shardq8.optim.placement import dtensor
from shardq8.optim.placement.base import Placement
from shardq8.optim.update.updater import Updater


class Engine:
    """The engine of an optimizer that we have not sharded: each parameter stays as it came.

    shardq8.parallel has a subclass for each stage, so the optimizers know nothing of ranks.
    """

    ranks = 1
    """How many ranks hold one copy of the state between them."""
    replica, replicas = 0, 1
    """Which copy of the state this rank has a shard of, and how many copies there are."""

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        """Given all of an optimizer's parameters, decides which ranks own the new ones.

        With `undivided`, as for Muon, each has a single owner.
        """

    def placement(self, param: Tensor, undivided: bool) -> Placement:
        """Returns the elements of an admitted parameter that this rank owns."""
        is_dtensor = dtensor.is_dtensor(param)
        return dtensor.LocalShard.of(param) if is_dtensor else Placement(0, param.numel())

    def copies_of(self, param: Tensor) -> tuple[int, int]:
        """Returns `replica` and `replicas` for one parameter."""
        return self.replica, self.replicas

    def name(self, param: Tensor) -> str | None:
        return None

    def require_unstepped_gradients(self) -> None:
        """Raises if gradients are gone before anyone could clip them."""

    def require_ready(self) -> None:
        """Raises if no step can be taken now."""

    def require_reduced(self, params: Iterable[Tensor]) -> None:
        """Raises if the gradients of these parameters differ from rank to rank."""

    def is_stepped(self, param: Tensor) -> bool:
        """Whether the backward pass has left `step` nothing to do for this parameter."""
        return False

    def step(self, updater: Updater) -> None:
        """Steps every bucket. Where weights do not travel, all parameters are in bucket 0."""
        self.step_bucket(0, [updater])

    def step_bucket(self, bucket: int, updaters: Iterable[Updater]) -> None:
        """Every weight at every stage is stepped through here, in `step` or during backward."""
        self.before_update(bucket)
        for updater in updaters:
            updater.update(bucket)
        self.publish(bucket)

    def before_update(self, bucket: int) -> None:
        """Keeps what `publish` needs of the old weights."""

    def publish(self, bucket: int) -> None:
        """Sends this rank's new weights to the ranks that hold them too."""
