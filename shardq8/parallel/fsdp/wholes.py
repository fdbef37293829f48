"""Runs a function on gathered copies of sharded tensors, and keeps what it writes to them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8._compat import fsdp_private
from shardq8.parallel import functions
from shardq8.parallel.fsdp.tensors import (
    IS_WEIGHT,
    UNREDUCED,
    GatheredCopy,
    Sharded,
    Whole,
    contents_of,
    full_tensor,
    owner_of,
)

_COPIES_AND_PICKLES = ("__reduce_ex__", "__deepcopy__")
_MODULES_OF_COLLECTIVES = ("torch.distributed", "torch._ops.c10d")


class _FromParameter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Tensor, whole: Tensor) -> Tensor:
        ctx.is_of_a_copy = owner_of(param) is None
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.is_of_a_copy:
            raise RuntimeError(
                "At stage 3 this copy of a model is sharded, so no rank can train it by itself. "
                "Make the copy inside `with shardq8.gathered(model):`, or freeze it."
            )
        return grad, None


def with_gradient_to(param: Tensor, whole: Tensor) -> Tensor:
    """Returns an alias of the gathered copy, whose whole gradient goes to the sharded parameter."""
    with fsdp_private.bookkeeping(), torch.enable_grad():
        return _FromParameter.apply(param, whole)


def as_whole(
    tensor: Any, origin: GatheredCopy | None = None, is_rank_local: bool = False
) -> Tensor:
    tensor.__class__ = Whole
    if origin or is_rank_local:
        tensor.origin, tensor.is_rank_local = origin, is_rank_local
    return tensor


def is_rank_local(tensor: Tensor) -> bool:
    """Whether the tensor comes from unreduced gradients, and so differs from rank to rank."""
    if isinstance(tensor, Sharded):
        return UNREDUCED in vars(fsdp_private.rows_in(tensor))
    return isinstance(tensor, Whole) and tensor.is_rank_local


def refuse_rank_local_write() -> NoReturn:
    raise RuntimeError(
        "This value comes from gradients that were computed inside no_sync(), and so differs from "
        "rank to rank. At stage 3 the ranks share one copy of the weights, which cannot take it. "
        "Run that backward pass outside no_sync(), or use stage=1."
    )


def plain(tensor: Any) -> Any:
    if not isinstance(tensor, Whole):
        return tensor
    with fsdp_private.without_overrides():
        return tensor.as_subclass(Tensor)


def gather(sharded: Sharded, purpose: str) -> Tensor:
    """Returns all rows, outside autograd. They may be a copy that the parameter's unit holds."""
    if (owner := owner_of(sharded)) is not None:
        return owner.whole(purpose)
    split, shape, rows = contents_of(sharded)
    split.announce(f"{purpose} of a weight or gradient of shape {list(shape)}")
    with fsdp_private.bookkeeping():
        whole, unreduced = split.whole(rows.to(sharded.device), shape), vars(rows).get(UNREDUCED)
        return whole if unreduced is None else whole.add_(unreduced)


def keep(origin: GatheredCopy) -> None:
    """Writes this rank's rows of a gathered copy back into the sharded tensor."""
    split, _, rows = contents_of(origin.sharded)
    with fsdp_private.bookkeeping():
        if UNREDUCED in vars(rows):  # each rank has changed its own sum
            vars(rows)[UNREDUCED] = origin.whole.clone()
            rows.zero_()
        else:
            rows.copy_(split.own_rows(origin.whole))
    split.may_be_written = True
    origin.mark_current()


def _refreshed(origin: GatheredCopy, purpose: str) -> GatheredCopy:
    """Gathers a stale copy again, so that the user's views of it show the current values."""
    if origin.is_stale:
        fresh = gather(origin.sharded, purpose)
        with fsdp_private.bookkeeping():
            origin.whole.data.copy_(fresh)
        origin.mark_current()
    return origin


def run(function: Any, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    name = functions.name_of(function)
    purpose = f"{name.removeprefix('get ')}()"
    copies: dict[int, Tensor] = {}
    origins: dict[int, GatheredCopy] = {}
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if isinstance(tensor, Sharded):
            whole = gather(tensor, purpose)
            origins[id(tensor)] = GatheredCopy(tensor, whole)
            is_recorded = torch.is_grad_enabled() and tensor.requires_grad
            with fsdp_private.bookkeeping():
                alias = whole.detach()
            copies[id(tensor)] = with_gradient_to(tensor, whole) if is_recorded else alias
        elif isinstance(tensor, Whole):
            copies[id(tensor)] = plain(tensor)
            if tensor.origin:
                origins[id(tensor)] = _refreshed(tensor.origin, purpose)
    versions = {key: _version(copies[key]) for key in origins}
    args, kwargs = functions.mapped((args, kwargs), lambda tensor: copies.get(id(tensor), tensor))
    result = function(*args, **kwargs)
    # A collective writes to its tensors without counting that.
    is_collective = getattr(function, "__module__", "").startswith(_MODULES_OF_COLLECTIVES)
    if is_collective and isinstance(result, dist.Work):
        result.wait()
    differs = any(map(is_rank_local, tensors))
    for key, origin in origins.items():
        if is_collective or _version(copies[key]) != versions[key]:
            if differs and not is_rank_local(origin.sharded):
                if (owner := owner_of(origin.sharded)) is not None:
                    owner.unit.wholes = None  # which may be what was written to
                refuse_rank_local_write()
            keep(origin)
    if name in ("numpy", "__array__") and any(map(_is_of_a_weight, origins.values())):
        result.flags.writeable = False  # a write to it could not reach the rows
    if function is full_tensor or fsdp_private.in_func_transform():
        return result

    given = {id(copies.get(id(tensor), tensor)): tensor for tensor in tensors}
    by_storage = {fsdp_private.storage_address(origin.whole): origin for origin in origins.values()}
    is_ours_alone = all(id(tensor) in copies for tensor in tensors)

    def returned(tensor: Tensor) -> Tensor:
        if id(tensor) in given:
            return given[id(tensor)]
        if type(tensor) is not Tensor or not fsdp_private.has_storage(tensor):
            return tensor
        origin = by_storage.get(fsdp_private.storage_address(tensor))
        return as_whole(tensor, origin, differs) if origin or is_ours_alone or differs else tensor

    return result if name in _COPIES_AND_PICKLES else functions.mapped(result, returned)


def _is_of_a_weight(origin: GatheredCopy) -> bool:
    return IS_WEIGHT in vars(fsdp_private.rows_in(origin.sharded))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else fsdp_private.version(tensor)
