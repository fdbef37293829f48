"""The kinds of tensor that users meet outside a block's forward pass."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardq8._compat import fsdp_private, torch_private
from shardq8.optim import background
from shardq8.optim.placement import dtensor
from shardq8.parallel import functions
from shardq8.parallel.fsdp.rows import RowSplit

OWNER = "_shardq8_owner"
"""The attribute by which a parameter, and whatever stands in for it, finds its Weight."""
ORIGINAL = "_shardq8_original"
"""The attribute that holds the parameter from before sharding. Its successors take its hash."""
IS_WEIGHT = "_shardq8_is_weight"
"""The attribute that marks rows as a parameter's own, and not a copy's or a gradient's."""
UNREDUCED = "_shardq8_unreduced"
"""The attribute of a gradient's rows that holds what this rank added under `no_sync()`."""
IS_ZEROED = "_shardq8_is_zeroed"
"""The attribute that marks a gradient's rows from when they are zeroed until the next reduction."""
USE_GATHERED = (
    "Enter `with shardq8.gathered(model):` on every rank, and do this inside, where the weights "
    "are whole. To save without gathering, call shardq8.save on every rank."
)


def _no_owner() -> None:
    return None


class Sharded(DTensor):
    """A parameter or gradient of stage 3, or a copy of one. It acts as the whole tensor would.

    `run` is `operations.run`, which is put there afterwards, since that module imports this one.
    """

    __slots__ = ()
    run: ClassVar[Callable[..., Any]]
    _shardq8_owner: Callable[[], Any] = staticmethod(_no_owner)

    def __init__(self, *_: Any, **__: Any) -> None:
        """Skips DTensor's constructor, which does nothing but takes longer than the tensor."""
        fsdp_private.forbid_raw_memory(self)  # an extension's kernel would follow a null pointer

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
        """Returns a plain tensor with the rows of all ranks. Call it on every rank."""
        return Sharded.run(full_tensor, (self,), {})

    def to_local(self, **options: Any) -> Tensor:
        """Returns a view of this rank's rows. No step overlaps for as long as it is kept."""
        rows, local = dtensor.local(self), super().to_local(**options)
        return rows.view_as(rows) if local is rows else local

    def redistribute(self, *args: Any, **options: Any) -> DTensor:
        """As for `to_local`, a result that keeps this rank's rows holds a view of them."""
        rows, result = dtensor.local(self), super().redistribute(*args, **options)
        if fsdp_private.rows_in(result) is rows and result is not self:
            fsdp_private.replace_rows(result, rows.view_as(rows))
        return result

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
        clone = self.detach().clone()
        return nn.Parameter(clone, self.requires_grad) if isinstance(self, nn.Parameter) else clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        if RowSplit.of(self).world.size == 1:  # the rows are the whole tensor
            rows = dtensor.local(self).detach()
            is_parameter = isinstance(self, nn.Parameter)
            whole = nn.Parameter(rows, self.requires_grad) if is_parameter else rows
            return whole.__reduce_ex__(protocol)
        raise RuntimeError(
            "At stage 3 this rank holds only part of each weight, so it cannot pickle or "
            f"torch.save one. {USE_GATHERED}"
        )

    @property
    def __tensor_flatten__(self) -> NoReturn:
        """Hides DTensor's method, which makes `Module.to` swap and torch.compile trace a tensor."""
        raise AttributeError("__tensor_flatten__")


class Offloaded(Sharded):
    """A sharded tensor whose rows are on the host, and which acts as one on the GPU would."""

    __slots__ = ()

    def __new__(cls, rows: Tensor, spec: Any, **_: Any) -> "Offloaded":
        gpu = getattr(spec.mesh, dtensor.ROW_SPLIT).device
        return fsdp_private.dtensor_elsewhere(cls, rows.cpu(), spec, gpu)

    def with_rows(self, rows: Tensor) -> "Sharded":
        return fsdp_private.dtensor_like(Offloaded, rows, self)

    device = property(lambda self: RowSplit.of(self).device)


def class_on(device: torch.device, split: RowSplit) -> type[Sharded]:
    """Returns the class of a sharded tensor that users see on this device."""
    return Offloaded if split.bus and device == split.device else Sharded


def full_tensor(whole: Tensor) -> Tensor:
    """Stands for `Sharded.full_tensor` among torch's functions."""
    return whole.clone()


def contents_of(sharded: Sharded) -> tuple[RowSplit, torch.Size, Tensor]:
    """Returns how the tensor is divided, its whole shape, and this rank's rows, ready for use."""
    background.wait_for([fsdp_private.rows_in(sharded)])
    return RowSplit.of(sharded), fsdp_private.shape_of(sharded), fsdp_private.rows_in(sharded)


def owner_of(tensor: Any) -> Any:
    """Returns the Weight of a parameter, or None for any other tensor."""
    return vars(tensor).get(OWNER, _no_owner)()


class GatheredCopy:
    """A gathered copy of a sharded tensor, which lives as long as the user has views of it."""

    def __init__(self, sharded: Sharded, whole: Tensor) -> None:
        self.sharded, self.whole = sharded, whole
        self.mark_current()

    def _stamp(self) -> tuple[int, int, int]:
        rows = fsdp_private.rows_in(self.sharded)
        return id(rows), fsdp_private.version(rows), RowSplit.of(self.sharded).steps

    def mark_current(self) -> None:
        self._current_at = self._stamp()

    @property
    def is_stale(self) -> bool:
        return self._current_at != self._stamp()


class Whole(Tensor):
    """An ordinary tensor that was computed from sharded ones alone, such as a norm.

    It has `full_tensor`, as a DTensor would. If it is a view, writes to it reach the sharded rows.
    """

    origin: GatheredCopy | None = None
    is_rank_local = False
    """Whether the values come from unreduced gradients, and so differ from rank to rank."""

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


def as_parameter(param: Tensor) -> Tensor:
    """`nn.Parameter` keeps the class of a `Whole`. This makes that very object ordinary."""
    if isinstance(param, Whole):
        for name in ("origin", "is_rank_local", "_is_param"):
            vars(param).pop(name, None)
        param.__class__ = nn.Parameter  # type: ignore[assignment]
    return param


class Replaced(nn.Parameter):
    """A parameter that has been taken out of the model. It acts as the sharded one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_lookup(func, args):
            return True
        args, kwargs = functions.mapped((args, kwargs or {}), successor)
        return func(*args, **kwargs)

    @property
    def grad(self) -> Tensor | None:
        return successor(self).grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        successor(self).grad = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(successor(self), name)

    def __hash__(self) -> int:
        return id(vars(self)[ORIGINAL])

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(successor(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(successor(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return successor(self).__reduce_ex__(protocol)


class Expired(Replaced):
    """A stand-in after its forward pass. The backward pass may still need its own values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch_private.in_backward():
            return super().__torch_function__(func, types, args, kwargs)
        with fsdp_private.without_overrides():
            args, kwargs = functions.mapped((args, kwargs or {}), _own_values)
        return func(*args, **kwargs)


def _own_values(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Expired) else tensor


def successor(tensor: Tensor) -> Tensor:
    """Returns the sharded parameter for one that it has replaced, and any other tensor as it is."""
    if not isinstance(tensor, Replaced):
        return tensor
    if (owner := owner_of(tensor)) is None:
        raise RuntimeError("This parameter belonged to a stage 3 model that no longer exists.")
    return owner.param


def is_lookup(function: Any, args: Any) -> bool:
    """Whether a dict or a set is comparing two objects for one parameter, which hash alike."""
    if functions.name_of(function) not in ("eq", "__eq__") or len(args) != 2:
        return False
    first, second = args
    if first is second or not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return owner_of(first) is owner_of(second) is not None


torch_private.allow_foreach(Sharded)
torch_private.allow_foreach(Offloaded)
