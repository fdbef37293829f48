"""What every way of dividing a parameter has in common. These classes do not divide it at all."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from shardq8._compat import torch_private
from shardq8.kernels.interface import is_plain


class Owners:
    """The processes among which something is divided. Equal ones share a collective."""

    def reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        """Counts each part once, however many replicas it has. It may overwrite `tensor`."""
        return tensor

    def meet(self, call: str, note: str = "") -> list[str]:
        """Comes before the collectives of a user's call, which may be on one rank alone."""
        return [note]


ALONE = Owners()


@dataclass(frozen=True)
class Placement:
    """The part of one parameter that this process steps."""

    start: int
    stop: int
    """The row-major elements of `local` whose state is here."""
    owners: Owners = ALONE
    grad_owners: Owners = ALONE
    """Those who hold the gradient between them. At stage 1 every rank has all of it."""
    bucket: int = 0
    """Parameters of one bucket are updated, and then published, together."""

    is_direct: ClassVar[bool] = True
    """Whether the kernel takes the parameter and an ordinary gradient as they are."""

    def local(self, param: Tensor) -> Tensor:
        """The tensor that holds this process's weights."""
        return param

    def origin(self, param: Tensor) -> int:
        """Where `local` begins in the whole parameter."""
        return 0

    def local_grad(self, param: Tensor, grad: Tensor) -> Tensor:
        """Shaped like `local`, or flat and for `start` to `stop` alone."""
        return torch_private.with_memory(grad) if is_plain(grad) else grad

    def grad_for_norm(self, param: Tensor, grad: Tensor, order: float) -> Tensor:
        """`local_grad`, or any tensor that has the same norm."""
        return self.local_grad(param, grad)

    def knows_norm(self, grad: Tensor) -> bool:
        """Whether `grad` can give the L2 norm of the whole gradient without other processes."""
        return False

    def check(self, param: Tensor, label: str) -> None:
        """Raises if the parameter cannot be stepped or loaded here."""

    def grad_shape(self, param: Tensor) -> tuple[int, ...]:
        return self.local(param).shape
