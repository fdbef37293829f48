"""What every way of dividing a parameter has in common. These classes do not divide it at all."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from shardq8._compat import torch_private
from shardq8.kernels.interface import is_plain


class Owners:
    """The ranks among which something is divided. Parameters with equal owners share a sum."""

    def reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        """Reduces over the shards, each once whatever its replicas. It may overwrite `tensor`."""
        return tensor

    def meet(self, call: str, note: str = "") -> list[str]:
        """Makes sure that every owner has made a user's call, and returns the note of each."""
        return [note]


ALONE = Owners()


@dataclass(frozen=True)
class Placement:
    """Where this rank's shard of a parameter lies, and where the gradient for it is."""

    start: int
    stop: int
    """The row-major elements of `local` whose state is here."""
    owners: Owners = ALONE
    grad_owners: Owners = ALONE
    """The ranks that hold the gradient between them. At stage 1 each has all of it."""
    bucket: int = 0
    """Parameters of one bucket are updated, and then published, together."""

    is_direct: ClassVar[bool] = True
    """Whether the kernel takes the parameter and an ordinary gradient as they are."""

    def local(self, param: Tensor) -> Tensor:
        """Returns the tensor that holds this rank's weights."""
        return param

    def origin(self, param: Tensor) -> int:
        """Returns where `local` begins in the whole parameter."""
        return 0

    def local_grad(self, param: Tensor, grad: Tensor) -> Tensor:
        """Returns a gradient that is shaped like `local`, or is flat and holds the shard alone."""
        return torch_private.with_memory(grad) if is_plain(grad) else grad

    def grad_for_norm(self, param: Tensor, grad: Tensor, order: float) -> Tensor:
        """Returns `local_grad`, or any tensor that has the same norm."""
        return self.local_grad(param, grad)

    def knows_norm(self, grad: Tensor) -> bool:
        """Whether `grad` can give the L2 norm of the whole gradient without other processes."""
        return False

    def check(self, param: Tensor, label: str) -> None:
        """Raises if the parameter cannot be stepped or loaded here."""

    def grad_shape(self, param: Tensor) -> tuple[int, ...]:
        return self.local(param).shape
