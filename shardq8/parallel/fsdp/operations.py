"""Gives a function of sharded tensors the result that it has on whole ones.

Element-wise functions run on each rank's rows, and a norm or a mean exchanges one number. Anything
else runs on a gathered copy, whose rows are copied back if the function wrote to it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardq8._compat import fsdp_private, torch_private
from shardq8.optim import background
from shardq8.parallel import functions
from shardq8.parallel.fsdp import attributes, wholes
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import (
    IS_ZEROED,
    UNREDUCED,
    Offloaded,
    Sharded,
    Whole,
    class_on,
    contents_of,
    is_lookup,
    owner_of,
    successor,
)
from shardq8.parallel.functions import Needs, mapped, tensors_in

Arguments = tuple[Any, ...]
Options = dict[str, Any]
_NOT_POSSIBLE: Any = object()
_READ_NO_ROWS = ("detach", "alias", "get data")
_NEED_NO_WAIT = (*_READ_NO_ROWS, "requires_grad_", "set requires_grad")
_ZEROING = ("zero_", "_foreach_zero_")


@torch_private.eager
def run(function: Any, args: Arguments, kwargs: Options) -> Any:
    name, tensors = functions.name_of(function), list(tensors_in((args, kwargs)))
    if name in _ZEROING and _zero_after_the_step(name, tensors):
        return args[0]
    if name not in _NEED_NO_WAIT:
        background.wait_for(fsdp_private.rows_in(t) for t in tensors if isinstance(t, Sharded))
        for split in {RowSplit.of(each) for each in tensors if isinstance(each, Offloaded)}:
            split.wait_for_copies()
    handler = attributes.HANDLERS.get(name) if args and isinstance(args[0], Sharded) else None
    if handler and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    if name == torch_private.FLATTEN_RNN_OP:  # it would only move a gathered copy
        return None
    if is_lookup(function, args):
        return True
    if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        return attributes.differentiate(function, args, kwargs)
    if any(_substitute(tensor) is not tensor for tensor in tensors):
        args, kwargs = mapped((args, kwargs), _substitute)
        return function(*args, **kwargs)
    if any(type(tensor) is DTensor for tensor in tensors):  # which the user has made
        return _on_dtensors(function, args, kwargs, tensors)
    if name in _READ_NO_ROWS and isinstance(args[0], Sharded):
        with fsdp_private.bookkeeping():
            return args[0].with_rows(fsdp_private.rows_in(args[0]))
    if name.startswith("new_") or (name in ("to", "type_as") and len(tensors) > 1):
        args, tensors = _with_examples_as_rows(name, args), tensors[:1]
        if not isinstance(args[0], Sharded | Whole):
            return function(*args, **kwargs)
    if name == torch_private.UNSCALE_OP:
        return _unscale(function, *args)
    if name in _ZEROING:
        for tensor in tensors:
            if isinstance(tensor, Sharded):
                vars(fsdp_private.rows_in(tensor)).pop(UNREDUCED, None)
                vars(fsdp_private.rows_in(tensor))[IS_ZEROED] = True
    needs = functions.needs(function)
    shortcut = _foreach_norm if name == "_foreach_norm" else _SHORTCUTS.get(needs)
    stays = not kwargs.get("requires_grad") and _can_stay_sharded(name, tensors)
    if shortcut and stays and (result := shortcut(function, args, kwargs)) is not _NOT_POSSIBLE:
        return result
    if name.startswith("_foreach_") and len(args[0]) > 1:
        return _one_at_a_time(function, args, kwargs)
    return wholes.run(function, args, kwargs, tensors)


def _zero_after_the_step(name: str, tensors: Sequence[Tensor]) -> bool:
    """Zeroes the tensors if the host's step is using any, and returns whether it did.

    The worker thread zeroes those in use, so that `zero_grad(set_to_none=False)` need not wait.
    """
    all_rows = {id(t): fsdp_private.rows_in(t) for t in tensors if isinstance(t, Offloaded)}
    in_use = {key: rows for key, rows in all_rows.items() if background.is_in_use(rows)}
    if not (in_use and _can_stay_sharded(name, tensors)):
        return False
    for tensor in tensors:
        if (rows := in_use.get(id(tensor))) is None:
            tensor.zero_()
            continue
        vars(rows)[IS_ZEROED] = True
        torch.autograd.graph.increment_version(rows)
        background.submit(rows.zero_, [rows])
    return True


def _substitute(tensor: Tensor) -> Tensor:
    """Inside its block's forward pass, a parameter acts as the gathered copy."""
    if isinstance(tensor, Sharded):
        owner = owner_of(tensor)
        return tensor if owner is None or owner.stand_in is None else owner.stand_in
    return successor(tensor)


def _on_dtensors(function: Any, args: Arguments, kwargs: Options, tensors: list[Tensor]) -> Any:
    """Passes each sharded tensor as an ordinary DTensor. Offloaded rows visit the GPU for that."""
    plain = {id(tensor): wholes.plain(tensor) for tensor in tensors}
    visiting = []
    for tensor in (each for each in tensors if isinstance(each, Sharded)):
        split, _, rows = contents_of(tensor)
        split.may_be_written = True
        plain[id(tensor)] = fsdp_private.dtensor_like(DTensor, rows.to(tensor.device), tensor)
        visiting += [(rows, plain[id(tensor)])] * isinstance(tensor, Offloaded)
    args, kwargs = mapped((args, kwargs), lambda tensor: plain[id(tensor)])
    result = function(*args, **kwargs)
    with fsdp_private.bookkeeping():
        for rows, visitor in visiting:
            rows.copy_(fsdp_private.rows_in(visitor))
    return result


def _with_examples_as_rows(name: str, args: Arguments) -> Arguments:
    """Passes the rows for `p` to `p.new_zeros(3)` or `x.to(p)`, which read no values of it."""
    first = 0 if name.startswith("new_") else 1
    example = args[first]
    rows = _example_of(example) if isinstance(example, Sharded) else example
    return *args[:first], wholes.plain(rows), *args[first + 1 :]


def _example_of(sharded: Sharded) -> Tensor:
    """Returns an empty tensor with the dtype, device and number of dimensions that users see."""
    return torch.empty([0] * sharded.dim(), dtype=sharded.dtype, device=sharded.device)


def _can_stay_sharded(name: str, tensors: Sequence[Tensor]) -> bool:
    """Whether a function may run on rows. Autograd needs wholes, as each rank has its own loss."""
    is_recorded = torch.is_grad_enabled() and name not in functions.BLANKS
    has_sharded = False
    with fsdp_private.without_overrides():
        for tensor in tensors:
            if is_recorded and tensor.requires_grad:
                return False
            if isinstance(tensor, Sharded):
                has_sharded = True
                if UNREDUCED in vars(fsdp_private.rows_in(tensor)):
                    return False
            elif isinstance(tensor, Whole) and (tensor.origin or tensor.is_rank_local):
                return False
    return has_sharded


def _rows_for(first: Sharded, tensor: Tensor, takes_wholes: bool) -> Any:
    """Returns the elements of an argument that go with this rank's rows of `first`."""
    split, shape = RowSplit.of(first), fsdp_private.shape_of(first)
    if isinstance(tensor, Sharded):
        its_split, its_shape, rows = contents_of(tensor)
        if its_shape != shape or not split.divides_like(its_split):
            return _NOT_POSSIBLE
    elif tensor.dim():
        # Only a write can take one: a result must not mix the rows of different ranks' activations.
        if not takes_wholes:
            return _NOT_POSSIBLE
        rows = split.own_rows(tensor.expand(shape))
    else:
        rows = tensor
    is_either_offloaded = isinstance(first, Offloaded) or isinstance(tensor, Offloaded)
    return rows.to(fsdp_private.rows_in(first).device) if is_either_offloaded else rows


def _on_rows(function: Any, args: Arguments, kwargs: Options) -> Any:
    name, tensors = functions.name_of(function), list(tensors_in((args, kwargs)))
    first = next(tensor for tensor in tensors if isinstance(tensor, Sharded))
    writes = functions.is_in_place(name) and tensors[0] is first
    if name == "where" and len(args) == 1:  # which lists indices
        return _NOT_POSSIBLE
    if RowSplit.of(first).bus and name in functions.CASTS - {"contiguous", "pin_memory"}:
        return _cast_on_the_host(function, args, kwargs, first)
    if isinstance(first, Offloaded) and (device := kwargs.get("device")) is not None:
        return _on_rows(function, args, kwargs | {"device": None}).to(device)
    with fsdp_private.bookkeeping():
        if name in ("to", "type_as"):
            rows = {id(tensor): tensor for tensor in tensors}
            rows[id(first)] = fsdp_private.rows_in(first)
        else:
            rows = {id(tensor): _rows_for(first, tensor, writes) for tensor in tensors}
        if any(each is _NOT_POSSIBLE for each in rows.values()):
            return _NOT_POSSIBLE
        if name not in functions.HARMLESS_ALONE:
            RowSplit.of(first).itinerary.note_computation()
        args, kwargs = mapped((args, kwargs), lambda tensor: rows[id(tensor)])
        result = function(*args, **kwargs)
        RowSplit.of(first).may_be_written = True
        if not isinstance(result, Tensor):
            return result
        same = next((tensor for tensor in tensors if rows[id(tensor)] is result), None)
        return first.with_rows(result.contiguous()) if same is None else same


def _cast_on_the_host(function: Any, args: Arguments, kwargs: Options, first: Sharded) -> Any:
    """Under `offload="all"` a move changes only the device that users see, and no rows leave."""
    with fsdp_private.bookkeeping():
        example = _example_of(first)
        args, kwargs = mapped((args, kwargs), lambda each: example if each is first else each)
        result = function(*args, **kwargs)
        if result is example or not isinstance(result, Tensor):
            return first if result is example else result
        rows = fsdp_private.rows_in(first).to(result.dtype, copy=True)
        cls = class_on(result.device, RowSplit.of(first))
        return fsdp_private.dtensor_like(
            cls, rows if cls is Offloaded else rows.to(result.device), first
        )


def _on_lists_of_rows(function: Any, args: Arguments, kwargs: Options) -> Any:
    firsts, writes = args[0], functions.is_in_place(functions.name_of(function))

    def rows_for(first: Tensor, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if isinstance(first, Sharded):
            return fsdp_private.rows_in(item) if item is first else _rows_for(first, item, writes)
        return _NOT_POSSIBLE if isinstance(item, Sharded) else item

    with fsdp_private.bookkeeping():
        if any(isinstance(first, Offloaded) for first in firsts):  # a scalar there suits all
            args = tuple(each.cpu() if type(each) in (Tensor, Whole) else each for each in args)
        lists = [
            list(map(rows_for, firsts, each)) if isinstance(each, list | tuple) else each
            for each in args
        ]
        items = (item for each in lists for item in (each if isinstance(each, list) else [each]))
        if any(item is _NOT_POSSIBLE or isinstance(item, Sharded) for item in items):
            return _NOT_POSSIBLE
        splits = {RowSplit.of(first) for first in firsts if isinstance(first, Sharded)}
        for split in splits:
            split.may_be_written = True
        if splits and functions.name_of(function) not in functions.HARMLESS_ALONE:
            split.itinerary.note_computation()
        results = function(*lists, **kwargs)
        if writes:
            return firsts
        pairs = zip(firsts, results, strict=True)
        return [t.with_rows(rows) if isinstance(t, Sharded) else rows for t, rows in pairs]


def _one_at_a_time(function: Any, args: Arguments, kwargs: Options) -> Any:
    """Runs a foreach function on each tensor by itself, so as not to gather the whole model."""
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = [[each[index]] if isinstance(each, list | tuple) else each for each in args]
        results += function(*own, **kwargs) or ()
    return results


def _reduced(function: Any, args: Arguments, kwargs: Options) -> Any:
    """Reduces all elements to one. Along a dimension, the tensor is gathered instead."""
    name, options = functions.name_of(function), dict(kwargs)
    is_norm = "norm" in name
    if not (args and isinstance(args[0], Sharded)) or len(args) > 1 + is_norm:
        return _NOT_POSSIBLE
    order = args[1] if len(args) > 1 else options.pop("p", options.pop("ord", 2))
    order = 2 if order in ("fro", None) else order
    dtype = options.pop("dtype", None)
    if any(each is not None and each is not False for each in options.values()):
        return _NOT_POSSIBLE
    split, shape, rows = contents_of(args[0])
    if is_norm:
        norms = _foreach_norm(None, ([args[0]], order), {"dtype": dtype})
        return norms if norms is _NOT_POSSIBLE else norms[0]
    is_sum = name in ("sum", "mean")
    if dtype is not None or (name == "mean" and not rows.is_floating_point()):
        return _NOT_POSSIBLE
    split.announce(f"{name}() of a weight or gradient of shape {list(shape)}")
    with fsdp_private.bookkeeping():
        reduce: Callable[[Tensor], Tensor] = torch.sum if is_sum else getattr(torch, name)
        values = rows if rows.numel() else rows.new_zeros(1)
        is_narrow = is_sum and rows.is_floating_point() and rows.itemsize < 4
        partial = values.sum(dtype=torch.float32) if is_narrow else reduce(values)
        total = reduce(split.all_gather(partial.to(args[0].device))[: split.holders(shape)])
        total = total / math.prod(shape) if name == "mean" else total
        return wholes.as_whole(total.to(rows.dtype) if is_narrow else total)


def _foreach_norm(_: Any, args: Arguments, kwargs: Options) -> Any:
    """Returns the norm of each whole tensor, through one collective for all of them."""
    tensors, order = args[0], args[1] if len(args) > 1 else kwargs.get("ord", 2)
    sharded = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
    split, rows = RowSplit.of(sharded[0]), list(map(fsdp_private.rows_in, sharded))
    is_alike = all(split.divides_like(each) for each in set(map(RowSplit.of, sharded)))
    kinds = {(each.dtype, each.device) for each in rows}
    if isinstance(order, str) or not (order > 0 and is_alike and rows[0].is_floating_point()):
        return _NOT_POSSIBLE
    if len(kinds) > 1:
        return _NOT_POSSIBLE
    what = f"of shape {list(fsdp_private.shape_of(sharded[0]))}"
    split.announce(
        f"the norm of a weight or gradient {what}"
        if len(sharded) == 1
        else f"the norm of {len(sharded)} weights or gradients"
    )
    with fsdp_private.bookkeeping():
        dtype = kwargs.get("dtype") or rows[0].dtype
        filled = [each if each.numel() else each.new_zeros(1) for each in rows]
        own = fsdp_private.each_norm(filled, order, torch.promote_types(dtype, torch.float32))
        everyones = split.all_gather(torch.stack(own).to(sharded[0].device))
        norms = iter(torch.linalg.vector_norm(everyones, order, 0).to(dtype).unbind())
        return [
            wholes.as_whole(
                next(norms)
                if isinstance(tensor, Sharded)
                else torch.linalg.vector_norm(tensor, order, dtype=kwargs.get("dtype"))
            )
            for tensor in tensors
        ]


def _unscale(function: Any, grads: Sequence[Tensor], found_inf: Tensor, scale: Tensor) -> None:
    """Unscales the rows of gradients, and tells every rank's GradScaler if any has overflowed."""
    split = RowSplit.of(next(grad for grad in grads if isinstance(grad, Sharded)))
    split.announce("GradScaler's unscale_")
    with fsdp_private.bookkeeping():
        rows = [fsdp_private.rows_in(grad) if isinstance(grad, Sharded) else grad for grad in grads]
        if on_the_host := [each for each in rows if each.device != found_inf.device]:
            function(on_the_host, found_there := found_inf.cpu(), scale.cpu())
            found_inf.copy_(found_there)
        if others := [each for each in rows if each.device == found_inf.device]:
            function(others, found_inf, scale)
        split.shard_group.all_reduce(found_inf, "MAX")


_SHORTCUTS = {
    Needs.ROWS: _on_rows,
    Needs.LISTS_OF_ROWS: _on_lists_of_rows,
    Needs.PARTIAL_RESULTS: _reduced,
}

Sharded.run = run
