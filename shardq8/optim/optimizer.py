"""The base of our optimizer classes, with the methods that users call."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from shardq8._compat import old_pickles, torch_private
from shardq8._plain import plain, plain_settings
from shardq8.comm.group import answer_meetings
from shardq8.optim.family import Family
from shardq8.optim.options import DEFAULTS, check_options
from shardq8.optim.shard_set import ShardSet, shard_set_of
from shardq8.optim.state_dict import loading, saving
from shardq8.optim.update import clipping

old_pickles.register_moved_names()


class Optimizer8bit(Optimizer):
    """Steps with 8-bit state. All options but `skip_nonfinite` can also be set per param group.

    Args:
        params: This and the other arguments are those of the rule's usual class.
    """

    # A subclass also inherits the class whose arguments it takes.
    # Lightning's wrapper subclasses our classes and forwards only attribute reads. So methods
    # that users call change objects in place, and never assign to `self`.

    _family: ClassVar[Family]
    _shard_set: ShardSet

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        if theirs := kwargs.keys() & {"optim_bits", "is_paged"}:
            raise TypeError(
                f"{min(theirs)} is an option of bitsandbytes. For 32-bit state pass codec='fp32', "
                "and in place of paging offload=True."
            )
        args, kwargs = plain(args), {name: plain(value) for name, value in kwargs.items()}
        options = {name: kwargs.pop(name, default) for name, default in DEFAULTS.items()}
        added = {flag: kwargs.pop(flag, False) for flag in self._family.added_flags}
        # The other base checks its arguments on a stand-in, so it makes nothing for real weights.
        try:
            super().__init__([torch.zeros(1, 1)], *args, **kwargs)
        except TypeError as error:
            error.add_note(f"{type(self).__name__} also takes {', '.join(DEFAULTS)}.")
            raise
        Optimizer.__init__(self, plain(params), self.defaults | added)
        if options["codec"] is None:
            options["codec"] = self._family.default_codec
        adopt(self, options)
        choose_who_unscales(self)
        answer_meetings()  # under plain DDP, nothing else of ours runs before a first save

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "codec" in self.defaults:  # otherwise torch's constructor is still running
            try:
                self._shard_set.complete(param_group)
            except Exception:
                self.param_groups.pop()
                raise

    @torch_private.reports_to_schedulers
    @torch_private.eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _step(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._shard_set.clip.drop()
        super().zero_grad(set_to_none)

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_nonfinite` has skipped. Reading it waits for the device."""
        return int(self._shard_set.skipped)

    @torch.no_grad()
    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of all gradients together, at any stage. Call it on every rank."""
        self._shard_set.swap.check_norm(self._shard_set.params())
        shards = self._shard_set.plan().shards
        factor = self._shard_set.clip.factor_for([shard.param for shard in shards])
        norm = clipping.grad_norm(shards, float(norm_type))
        return norm if factor is None else norm * factor

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the global norm, at any stage, and returns that norm. Call it on every rank.

        The next step's kernel applies the factor, and `p.grad` stays as it is. So call it last.
        """
        max_norm = plain(max_norm)
        if not isinstance(max_norm, int | float | Tensor):
            raise TypeError("This takes max_norm first. It clips the optimizer's own parameters.")
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm!r}.")
        self._shard_set.engine.require_unstepped_gradients()
        norm = self.grad_norm(norm_type)
        params = list(dict.fromkeys(self._shard_set.params()))
        factor = (max_norm / (norm.float() + 1e-6)).clamp(max=1)
        earlier = self._shard_set.clip.factor_for(params)
        self._shard_set.clip.hold(factor if earlier is None else factor * earlier, params)
        return norm

    @torch_private.eager
    def state_dict(self) -> dict[str, Any]:
        return saving.state_dict_of(self)

    @torch_private.eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state, or that of torch.optim, bitsandbytes or torchao.

        A sharded optimizer takes its part of a whole state dict.
        """
        loading.load(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._shard_set.require_whole("A copy or a pickle")
        self._shard_set.require_finished_step()
        return super().__getstate__() | {
            "_fp32_params": self._shard_set.fp32_params,
            "_skipped": int(self._shard_set.skipped),
            "_partitions": dict(vars(self._shard_set.swap)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier, state = vars(self).get("_shard_set"), old_pickles.as_plain_data(state)
        self._shard_set = shard_set = earlier or ShardSet(
            self, self._family
        )  # users call this to reset state
        shard_set.restart()
        shard_set.fp32_params = state.pop("_fp32_params", shard_set.fp32_params)
        vars(shard_set.swap).update(state.pop("_partitions", {}))
        if "_skipped" in state:
            shard_set.skipped.reset(state.pop("_skipped"))
        # The torch class in between would look for its own state layout.
        Optimizer.__setstate__(self, state)
        if earlier is None:
            self._shard_set.guard_state()
        choose_who_unscales(self)
        answer_meetings()


@torch.no_grad()
def _step(optimizer: Optimizer8bit) -> None:
    torch_private.note_step(optimizer)
    # GradScaler sets these two for the length of the step.
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    shard_set_of(optimizer).step(scale, found_inf)


torch_private.divert_inherited_step(Optimizer8bit, _step)


def family_of(cls: type[Optimizer8bit]) -> Family:
    return cls._family


def adopt(optimizer: Optimizer8bit, defaults: Mapping[str, Any]) -> None:
    """Adds what a torch optimizer lacks to become one of ours."""
    shard_set = vars(optimizer).setdefault(
        "_shard_set", ShardSet(optimizer, family_of(type(optimizer)))
    )
    shard_set.restart()  # one whose constructor is called again stays sharded
    merged = {**defaults, **optimizer.defaults}
    optimizer.defaults = plain_settings(merged, merged)
    check_options(optimizer.defaults)
    for group in optimizer.param_groups:
        shard_set.complete(group)


def choose_who_unscales(optimizer: Optimizer8bit) -> None:
    # Only on request, as in torch: Lightning refuses to clip for an optimizer that unscales.
    if optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"):
        torch_private.unscale_in_step(optimizer)
