"""The two kinds of tensor that users meet outside a block's forward pass."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardq8._compat import fsdp_private, torch_private
from shardq8.parallel.fsdp import functions
from shardq8.parallel.fsdp.rows import RowSplit

OWNER = "_shardq8_owner"
"""The attribute by which a parameter, and whatever stands in for it, finds its Weight."""
ORIGINAL = "_shardq8_original"
"""The attribute that holds the parameter from before sharding, whose hash all of them take."""
IS_WEIGHT = "_shardq8_is_weight"
"""The attribute of rows that are a parameter's own, and not a copy."""
UNREDUCED = "_shardq8_unreduced"
"""The attribute of a gradient's rows that holds what this rank added under `no_sync()`."""
USE_GATHERED = (
    "Enter `with shardq8.gathered(model):` on every rank, and do this inside, where the weights "
    "are whole. To save without gathering, call shardq8.save on every rank."
)


def _no_owner() -> None:
    return None


class Sharded(DTensor):
    """A parameter or gradient of stage 3, or a copy of one. It acts as the whole tensor would.

    operations.py says how. It builds on this class, so layout.py puts it in `run`.
    """

    __slots__ = ()
    run: ClassVar[Callable[..., Any]]
    _shardq8_owner: Callable[[], Any] = staticmethod(_no_owner)

    def __init__(self, *_: Any, **__: Any) -> None:
        """DTensor's does nothing either, but takes longer than making the tensor."""

    @classmethod
    def cut(cls, rows: Tensor, shape: Any, split: RowSplit) -> "Sharded":
        return fsdp_private.new_dtensor(cls, rows, shape, split.mesh, split.placements)

    def with_rows(self, rows: Tensor) -> "Sharded":
        return fsdp_private.dtensor_like(Sharded, rows, self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if functions.needs(func) is functions.Needs.FACTS:
            with fsdp_private.without_overrides():
                return func(*args, **kwargs or {})
        return Sharded.run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only code that has turned `__torch_function__` off comes this way."""
        return Sharded.run(func, args, kwargs or {})

    # An optimizer reads these in every step, and this way is ten times as fast.
    dtype = property(lambda self: fsdp_private.rows_in(self).dtype)
    device = property(lambda self: fsdp_private.rows_in(self).device)

    @property
    def grad(self) -> Any:
        if (owner := self._shardq8_owner()) is not None and owner.backward.is_running:
            return owner.grad_during_backward()
        return fsdp_private.stored_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        owner = self._shardq8_owner()
        if value is None and (owner is None or not owner.backward.is_running):
            fsdp_private.store_grad(self, None)  # `zero_grad` takes this short way
        else:
            fsdp_private.GRAD.__set__(self, value)

    def full_tensor(self, **_: Any) -> Tensor:
        """Call it on every rank."""
        return Sharded.run(full_tensor, (self,), {})

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"<a tensor of shape {list(self.shape)} and {self.dtype}, sharded by stage 3. "
            "See its values with full_tensor() or shardq8.gathered, on every rank>"
        )

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __hash__(self) -> int:
        """A parameter keeps its place in the sets and dicts that were made before sharding."""
        return id(vars(self).get(ORIGINAL, self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(
            "At stage 3 this rank holds only part of each weight, so it cannot pickle or "
            f"torch.save one. {USE_GATHERED}"
        )

    @property
    def __tensor_flatten__(self) -> NoReturn:
        """Without it `Module.to` keeps the parameter, and torch.compile leaves it to us."""
        raise AttributeError("__tensor_flatten__")


def full_tensor(whole: Tensor) -> Tensor:
    """Stands for `Sharded.full_tensor` among torch's functions."""
    return whole.clone()


def owner_of(tensor: Any) -> Any:
    """Returns the Weight of a parameter, or None for any other tensor."""
    return vars(tensor).get(OWNER, _no_owner)()


class Origin:
    """A gathered copy of a sharded tensor, of which the user has views."""

    def __init__(self, sharded: Sharded, whole: Tensor) -> None:
        self.sharded, self.whole = sharded, whole
        self.note_agreement()

    def _stamp(self) -> "_Stamp":
        rows = fsdp_private.rows_in(self.sharded)
        return _Stamp(id(rows), fsdp_private.version(rows), RowSplit.of(self.sharded).steps)

    def note_agreement(self) -> None:
        self._agreed_at = self._stamp()

    @property
    def is_stale(self) -> bool:
        return self._agreed_at != self._stamp()


class _Stamp(NamedTuple):
    rows: int
    version: int
    steps: int


class Whole(Tensor):
    """An ordinary tensor that was computed from sharded ones alone, such as a norm.

    It has `full_tensor`, as a DTensor would. If it is a view, writes to it reach the sharded rows.
    """

    origin: Origin | None = None
    is_one_ranks = False
    """Whether it comes from a gradient that was not reduced, and so differs from rank to rank."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = functions.name_of(func)
        if functions.needs(func) is functions.Needs.FACTS or name in _ON_THE_OBJECT_ITSELF:
            with fsdp_private.without_overrides():
                return func(*args, **kwargs or {})
        if name == "to" and len(args) == 2 and type(args[1]) is torch.device and not kwargs:
            with fsdp_private.without_overrides():  # clipping does this to every norm
                if args[0].device == args[1]:
                    return args[0]
        return Sharded.run(func, args, kwargs or {})

    def full_tensor(self, **_: Any) -> Tensor:
        return Sharded.run(full_tensor, (self,), {})


_ON_THE_OBJECT_ITSELF = {
    *("get grad", "set grad", "set requires_grad", "requires_grad_", "register_hook", "detach_"),
}

torch_private.allow_foreach(Sharded)
