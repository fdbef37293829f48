"""What `p.grad` is at stage 2."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.comm.group import Group

Norm = tuple[Tensor, int]
"""A vector of the norms of a whole pass, which are scaled together, and one norm's index in it."""


class Spent(NamedTuple):
    own_norm: Tensor
    """The norm of this rank's shard before any clipping. It is empty if the shard is."""
    clip_value: float | None


@dataclass(eq=False, slots=True)
class GradShard:
    group: Group
    start: int
    count: int
    dtype: torch.dtype
    """That of the gradient, as users see it and as it travels. `values` may be in fp32."""
    values: Tensor
    """This rank's shard of the reduced gradient. It is empty until the reduction lands."""
    norm: Norm | None = None
    """The L2 norm of the whole gradient, while it is known."""
    unreduced: Tensor | None = None
    """A whole local gradient that arrived since the last reduction."""
    spent: Spent | None = None
    """Set once the backward pass has stepped with it, and freed its values."""
    is_zeroed: bool = False
    """Whether nothing has been added since `zero_grad(set_to_none=False)`."""

    @property
    def is_unwritten_zero(self) -> bool:
        return self.count > 1 and self.values.stride() == (0,)

    @property
    def for_norm(self) -> Tensor:
        """A tensor with the L2 norm of this rank's shard."""
        return self.values if self.spent is None else self.spent.own_norm

    def spend(self, own_norm: Tensor | None, clip_value: float | None) -> None:
        self.values = nothing(self.dtype, self.values.device)
        empty = nothing(torch.float32, self.values.device)
        self.spent = Spent(empty if own_norm is None else own_norm.view(1), clip_value)


@functools.cache
def nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the one tensor that stands for every shard that is empty or has not landed yet."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


class ShardedGrad(Tensor):
    """A gradient of which this rank holds one shard.

    It has the parameter's shape and no storage. It answers exactly what needs no communication:
    scaling, clamping, zeroing and the L2 norm. That is all that torch's clipping functions,
    GradScaler and `zero_grad` ask. Anything else raises, where a missing or partial gradient
    would have given a wrong number.
    """

    shard: GradShard
    __torch_function__ = torch_private.disabled_torch_function

    @classmethod
    def standing_for(cls, like: Tensor, shard: GradShard) -> "ShardedGrad":
        grad = torch_private.tensor_without_storage(cls, like, shard.dtype)
        grad.shard = shard
        return grad

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, ShardedGrad) or value.shard is not self.shard:
            raise _misuse("an assignment to .data")

    def full_tensor(self) -> Tensor:
        """A copy of the whole gradient. Call it on every rank."""
        shard = _reduced(self)
        shard.group.meet("p.grad.full_tensor")
        whole = shard.values.new_zeros(self.numel(), dtype=shard.dtype)
        whole[shard.start : shard.start + shard.values.numel()] = shard.values
        shard.group.all_reduce(whole)
        return whole.view(self.shape)

    def numpy(self, **_: Any) -> NoReturn:
        raise _misuse("an export of its values")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self.numpy()

    # These never reach the dispatcher.
    tolist = __dlpack__ = __reduce_ex__ = __array__

    def share_memory_(self) -> "ShardedGrad":
        """torch's method would follow the null pointer of the storage that this tensor lacks."""
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGrad(shape={list(self.shape)}, held={self.shard.values.numel()})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, (first, *rest) = func.overloadpacket.__name__, args
        if name == torch_private.UNSCALE_OP:
            return _unscale(first, *rest)
        if not name.startswith("_foreach_"):
            return _apply(name, first, rest, kwargs or {})
        takes_lists = any(isinstance(value, list) for value in rest)
        if name in _ON_LISTS and not takes_lists and set(map(type, first)) == {ShardedGrad}:
            return _ON_LISTS[name](first, *rest, **kwargs or {})
        results = []
        for index, grad in enumerate(first):
            arguments = [value[index] if isinstance(value, list) else value for value in rest]
            results.append(_apply(name.removeprefix("_foreach_"), grad, arguments, kwargs or {}))
        return None if name.endswith("_") else results


def _apply(name: str, grad: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    if not isinstance(grad, ShardedGrad):
        if any(isinstance(value, ShardedGrad) for value in arguments) or isinstance(grad, list):
            raise _misuse(name)
        return getattr(grad, name)(*arguments, **options)  # a plain gradient in a foreach list
    if name == "add_" and torch_private.in_backward():
        shard = grad.shard  # autograd is accumulating
        shard.unreduced = (
            arguments[0] if shard.unreduced is None else shard.unreduced + arguments[0]
        )
        return grad
    if name not in _OPERATIONS or any(isinstance(v, Tensor) and v.numel() != 1 for v in arguments):
        raise _misuse(name)
    result = _OPERATIONS[name](grad, name, *arguments, **options)
    return grad if result is None else result


def _alias(grad: ShardedGrad, _: str) -> Tensor:
    return ShardedGrad.standing_for(grad, grad.shard)


def _zero(grad: ShardedGrad, _: str) -> None:
    shard = grad.shard
    if shard.spent is not None:  # real zeros would take the memory back
        shard.values, shard.spent = shard.values.new_zeros(1).expand(shard.count), None
    shard.values.zero_()
    shard.is_zeroed = True
    shard.norm, shard.unreduced = (shard.values.new_zeros(1, dtype=torch.float32), 0), None


def _scale(grad: ShardedGrad, name: str, factor: Tensor | float) -> None:
    shard = _reduced(grad)
    factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
    if shard.count:
        getattr(shard.values, name)(factor)
    if shard.norm is not None:
        vector, at = shard.norm
        shard.norm = getattr(vector[at : at + 1].clone(), name)(abs(factor)), 0


def _multiply_all(grads: Sequence[ShardedGrad], factor: Tensor | float) -> None:
    """Scales the gradients and their norms in a few launches, however many there are."""
    shards = list(map(_reduced, grads))
    if filled := [shard.values for shard in shards if shard.count]:
        torch_private.foreach_mul_(filled, factor)
    known = [(shard, shard.norm) for shard in shards if shard.norm is not None]
    scaled = _once_per_vector([norm for _, norm in known], lambda vector: (vector * factor).abs_())
    for (shard, (_, at)), vector in zip(known, scaled, strict=True):
        shard.norm = vector, at


def _once_per_vector(norms: Sequence[Norm], change: Callable[[Tensor], Any]) -> list[Any]:
    vectors = {id(vector): vector for vector, _ in norms}
    changed = {key: change(vector) for key, vector in vectors.items()}
    return [changed[id(vector)] for vector, _ in norms]


def _each_element(grad: ShardedGrad, name: str, *arguments: Any, **options: Any) -> None:
    if (spent := grad.shard.spent) and (bound := spent.clip_value) is not None:
        done = {"clamp_": (-bound, bound), "clamp_min_": (-bound,), "clamp_max_": (bound,)}
        if arguments == done.get(name):
            return
    shard = _reduced(grad)
    getattr(shard.values, name)(*arguments, **options)
    shard.norm = None


def _norm(
    grad: ShardedGrad,
    _: str,
    order: Any = 2,
    dim: Any = None,
    keep: bool = False,
    dtype: Any = None,
) -> Tensor:
    is_whole = not keep and not (dim and len(dim) != grad.dim())
    vector, at = _known_norm(grad, is_l2=order == 2 and is_whole)
    return vector[at].to(dtype or grad.dtype, copy=True)


def _all_norms(grads: Sequence[ShardedGrad], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    dtypes = {dtype or grad.dtype for grad in grads}
    if len(dtypes) > 1:
        return [_norm(grad, "norm", order) for grad in grads]
    (dtype,), norms = dtypes, [_known_norm(grad, is_l2=order == 2) for grad in grads]
    copies = _once_per_vector(norms, lambda vector: vector.to(dtype, copy=True).unbind())
    return [scalars[at] for scalars, (_, at) in zip(copies, norms, strict=True)]


def _unscale(grads: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """A norm is summed over all ranks, so an overflow on any shows on all."""
    if not all(isinstance(grad, ShardedGrad) for grad in grads):
        raise unreduced_error()
    norms = torch.stack(_all_norms(grads, dtype=torch.float32))
    found_inf.masked_fill_(~norms.isfinite().all(), 1.0)
    _multiply_all(grads, inverse_scale.reshape(()))


_ON_LISTS: dict[str, Callable[..., Any]] = {
    "_foreach_mul_": _multiply_all,
    "_foreach_norm": _all_norms,
}
_OPERATIONS: dict[str, Callable[..., Tensor | None]] = {
    "zero_": _zero,
    **dict.fromkeys(("detach", "alias"), _alias),
    **dict.fromkeys(("mul_", "div_"), _scale),
    **dict.fromkeys(("clamp_", "clamp_min_", "clamp_max_", "nan_to_num_"), _each_element),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
}


def _reduced(grad: ShardedGrad) -> GradShard:
    if grad.shard.unreduced is not None:
        raise unreduced_error()
    if grad.shard.spent is not None:
        raise spent_error()
    return grad.shard


def _known_norm(grad: ShardedGrad, is_l2: bool) -> Norm:
    if not is_l2:
        raise _misuse("a norm other than the whole L2 norm")
    if grad.shard.unreduced is not None:
        raise unreduced_error()
    norm = grad.shard.norm
    if norm is None:
        raise _misuse("a norm after clamping or during backward")
    return norm


def unreduced_error() -> RuntimeError:
    return RuntimeError(
        "At stage 2 a gradient must come from a backward pass outside no_sync(), which reduces it "
        "over the ranks. This one was assigned by hand or left by no_sync(). Use stage=1 to "
        "assign p.grad."
    )


def spent_error() -> RuntimeError:
    return RuntimeError(
        "With step_in_backward=True the backward pass has stepped with the gradients and freed "
        "them, and only their L2 norms are left. Pass clip_value=... to clip by value, or change "
        "gradients with p.register_hook(). Clipping by norm and GradScaler cannot work: train in "
        "bfloat16, or leave step_in_backward out."
    )


def _misuse(what: str) -> RuntimeError:
    return RuntimeError(
        f"At stage 2 p.grad holds only this rank's part of the gradient, and cannot do {what}. "
        "Call optimizer.grad_norm() or p.grad.full_tensor() on every rank, change gradients with "
        "p.register_hook(), call zero_grad() before moving the model, pass every optimizer to "
        "shardq8.shard, or use stage=1."
    )
