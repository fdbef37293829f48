from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from shardq8 import _torch_private, backends
from shardq8.backends.work import Variant
from shardq8.codecs import FP32, Codec, codec_named
from shardq8.nn import stable_parameters
from shardq8.optim import checks, loading, schema
from shardq8.optim.clipping import PendingClip
from shardq8.optim.controls import SkipCount
from shardq8.optim.partitions import PartitionGuard
from shardq8.optim.saved import CheckpointError
from shardq8.optim.sharing import Sharing
from shardq8.optim.stepper import Stepper
from shardq8.rules import Rule

MIN_8BIT_SIZE = 4096


class Optimizer8bit(Optimizer):
    """Steps with 8-bit state. A subclass also inherits the class whose arguments it takes.

    Args:
        codec: "lattice", "dynamic" or "fp32". None means "lattice".
        min_8bit_size: Parameters with fewer elements keep fp32 state.
        backend: "auto", "cpu", "cuda" or "reference".
        stochastic_rounding: Whether bf16 and fp16 weights are rounded stochastically.
        master_weights: Keeps 16 more bits of each bf16 or fp16 weight in the state instead.
        skip_nonfinite: Skips a whole step, on every rank, if any gradient is not finite.

    All but the last can also be set per param group.
    """

    # Lightning's wrapper subclasses our classes and forwards only attribute reads. So methods
    # that users call change objects in place, and never assign to `self`.

    _rule_name: ClassVar[str]
    _marks: ClassVar[tuple[str, ...]]
    """The keys by which to know this rule's param groups, when another library saved them."""
    _lacks_capturable: ClassVar[bool] = False
    """Whether torch's class has no such argument."""
    _default_codec: ClassVar[str] = "lattice"
    _option_names = (
        "codec",
        "min_8bit_size",
        "backend",
        "stochastic_rounding",
        "master_weights",
        "skip_nonfinite",
    )

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        codec: str | None = None,
        min_8bit_size: int = MIN_8BIT_SIZE,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        master_weights: bool = False,
        skip_nonfinite: bool = False,
        **kwargs: Any,
    ) -> None:
        if theirs := kwargs.keys() & {"optim_bits", "is_paged"}:
            raise TypeError(
                f"{min(theirs)} is an option of bitsandbytes. For 32-bit state pass codec='fp32', "
                "and in place of paging use shardq8.shard."
            )
        added = {"capturable": kwargs.pop("capturable", False)} if self._lacks_capturable else {}
        # The other base checks its arguments on a stand-in, so it makes nothing for real weights.
        super().__init__([torch.zeros(())], *args, **kwargs)
        Optimizer.__init__(self, params, self.defaults | added)
        self._adopt(
            {
                "codec": self._default_codec if codec is None else codec,
                "min_8bit_size": min_8bit_size,
                "backend": backend,
                "stochastic_rounding": stochastic_rounding,
                "master_weights": master_weights,
                "skip_nonfinite": skip_nonfinite,
            }
        )
        self._choose_who_unscales()

    @classmethod
    def _rule(cls, group: Mapping[str, Any]) -> Rule:
        raise NotImplementedError

    def _import_group(self, group: dict[str, Any]) -> dict[str, Any]:
        """Takes a group that another library saved, or raises CheckpointError."""
        if (
            any(key not in group for key in self._marks)
            or len(group.get("betas", ())) != len(self.defaults.get("betas", ()))
            or any(
                key in group and key not in self.defaults
                for key in ("trust_clip", "trust_coefficient")
            )
        ):
            raise CheckpointError(f"A param group holds {group}: another rule saved it.")
        return group

    def _adopt(self, defaults: Mapping[str, Any]) -> None:
        """Adds what a torch optimizer lacks to become one of ours."""
        self._sharing, self._stepper, self._clip = Sharing(), Stepper(), PendingClip()
        self._skipped, self._partitions = SkipCount(), PartitionGuard()
        self._fp32_params: set[Tensor] = set()
        self.defaults = {**defaults, **self.defaults}
        checks.check_options(self.defaults)
        for group in self.param_groups:
            self._complete(group)

    def _choose_who_unscales(self) -> None:
        # Only on request, as in torch: Lightning refuses to clip for an optimizer that unscales.
        if self.defaults.get("fused") or self.defaults.get("capturable"):
            _torch_private.unscale_in_step(self)

    def _complete(self, group: dict[str, Any]) -> None:
        for key, value in self.defaults.items():
            group.setdefault(key, value)
        if group["codec"] is None:
            group["codec"] = self.defaults["codec"]
        checks.check_options(group)
        self._rule(group).hyperparameters(group)
        for param in group["params"]:
            if param.requires_grad:
                checks.check_dtype(param, param.dtype, self._label)
        self._fp32_params.update(stable_parameters().intersection(group["params"]))
        self._partitions.note(self, group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "codec" in self.defaults:  # otherwise torch's constructor is still running
            try:
                self._complete(param_group)
            except Exception:
                self.param_groups.pop()
                raise

    @_torch_private.reports_to_schedulers
    @_torch_private.eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        _torch_private.note_step(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._stepper.step(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._clip.drop()
        super().zero_grad(set_to_none)

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_nonfinite` has skipped. Reading it waits for the device."""
        return int(self._skipped)

    @torch.no_grad()
    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of all gradients together, at any stage. Call it on every rank."""
        self._partitions.check_norm(self)
        params = self._unique_params()
        factor = self._clip.factor_for(params)
        norm = self._sharing.grad_norm(params, float(norm_type))
        return norm if factor is None else norm * factor

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the global norm, at any stage, and returns that norm. Call it on every rank.

        The next step's kernel applies the factor, and `p.grad` stays as it is. So call it last.
        """
        if not isinstance(max_norm, int | float | Tensor):
            raise TypeError("This takes max_norm first. It clips the optimizer's own parameters.")
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm!r}.")
        norm = self.grad_norm(norm_type)
        params, factor = self._unique_params(), (max_norm / (norm.float() + 1e-6)).clamp(max=1)
        earlier = self._clip.factor_for(params)
        self._clip.hold(factor if earlier is None else factor * earlier, params)
        return norm

    @_torch_private.eager
    def state_dict(self) -> dict[str, Any]:
        self._require_whole("state_dict()")
        return self._state_dict(as_shares=False)

    def _state_dict(self, as_shares: bool) -> dict[str, Any]:
        if self._stepper.is_torn:
            raise RuntimeError(
                "The last optimizer step failed half way, so some weights are stepped and others "
                "are not. Nothing was saved. Resume from the last checkpoint."
            )
        for hook in _torch_private.hooks(self, "state_dict_pre"):
            hook(self)
        state_dict = schema.write(self, as_shares)
        for hook in _torch_private.hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    @_torch_private.eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state, or that of torch.optim, bitsandbytes or torchao.

        A sharded optimizer takes its part of a whole state dict.
        """
        staged = loading.stage_with_hooks(self, state_dict)
        staged.commit()
        staged.announce()

    def __getstate__(self) -> dict[str, Any]:
        self._require_whole("A copy or a pickle")
        return {
            **super().__getstate__(),
            "_fp32_params": self._fp32_params,
            "_skipped": self._skipped,
            "_partitions": self._partitions,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The torch class in between would look for its own state layout.
        Optimizer.__setstate__(self, state)
        self._sharing, self._stepper, self._clip = Sharing(), Stepper(), PendingClip()
        self._choose_who_unscales()

    def _require_whole(self, what: str) -> None:
        if self._sharing.world_size > 1:
            raise RuntimeError(
                f"{what} of a sharded optimizer would hold one rank's state alone. Call "
                "shardq8.save, trainer.save_checkpoint or fabric.save on every rank."
            )

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _unique_params(self) -> list[Tensor]:
        return list({id(param): param for param in self._params()}.values())

    def _is_corrected(self, param: Tensor, group: Mapping[str, Any]) -> bool:
        return group["master_weights"] and param.dtype != torch.float32

    def _codec(self, param: Tensor, group: Mapping[str, Any]) -> Codec:
        group = {**self.defaults, **group}
        is_small = param.numel() < group["min_8bit_size"]
        if is_small or param in self._fp32_params or not self._rule(group).slots:
            return FP32
        return codec_named(group["codec"])

    def _variant(self, param: Tensor, group: Mapping[str, Any], grad: torch.dtype) -> Variant:
        corrected = self._is_corrected(param, group)
        stochastic = group["stochastic_rounding"] and param.dtype != torch.float32 and not corrected
        codec = self._codec(param, group)
        return Variant(self._rule(group), codec, param.dtype, grad, stochastic, corrected)

    def _back_ends(self) -> set[str]:
        return {
            backends.name_for(group["backend"], self._variant(p, group, p.dtype), p.device)
            for group in self.param_groups
            for p in group["params"]
            if p.requires_grad
        }

    def _names(self) -> dict[Tensor, str]:
        """The model's names where we know the model, and otherwise those the user gave."""
        names: dict[Tensor, str] = {}
        for group in self.param_groups:
            names |= dict(zip(group["params"], group.get("param_names", ()), strict=False))
            names |= {p: name for p in group["params"] if (name := self._sharing.name(p))}
        return names if len(set(names.values())) == len(names) else {}

    def _label(self, param: Tensor) -> str:
        if name := self._names().get(param):
            return f"parameter {name!r}"
        index = next(i for i, other in enumerate(self._params()) if other is param)
        return f"parameter {index} (shape {list(param.shape)})"
