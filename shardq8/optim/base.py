from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from shardq8 import _torch_private
from shardq8.codecs import FP32, Codec, codec_named
from shardq8.optim import checks, loading, schema
from shardq8.optim.sharing import Sharing
from shardq8.optim.stepper import Stepper
from shardq8.rules import Rule


class Optimizer8bit(Optimizer):
    """Steps with 8-bit state. A subclass also inherits the torch class whose arguments it takes.

    Args:
        codec: "lattice", "dynamic" or "fp32". None chooses the rule's default.
        min_8bit_size: Parameters with fewer elements keep fp32 state.
        backend: "auto", "cpu", "cuda" or "reference".
        stochastic_rounding: Whether bf16 and fp16 weights are rounded stochastically.

    Each of these can also be set per param group.
    """

    # Lightning's wrapper subclasses our classes and forwards only attribute reads. So methods
    # that users call change objects in place, and never assign to `self`.

    _rule_name: ClassVar[str]
    _default_codec: ClassVar[str]
    _option_names = ("codec", "min_8bit_size", "backend", "stochastic_rounding")

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        codec: str | None = None,
        min_8bit_size: int = 4096,
        backend: str = "auto",
        stochastic_rounding: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, *args, **kwargs)
        self._adopt(
            {
                "codec": self._default_codec if codec is None else codec,
                "min_8bit_size": min_8bit_size,
                "backend": backend,
                "stochastic_rounding": stochastic_rounding,
            }
        )

    @classmethod
    def _rule(cls, group: Mapping[str, Any]) -> Rule:
        raise NotImplementedError

    def _import_group(self, group: dict[str, Any], from_bitsandbytes: bool) -> dict[str, Any]:
        """Puts another library's hyperparameters in our terms, or raises CheckpointError."""
        return group

    def _adopt(self, defaults: Mapping[str, Any]) -> None:
        """Adds what a torch optimizer lacks to become one of ours."""
        self._sharing, self._stepper = Sharing(), Stepper()
        self._fp32_params: set[Tensor] = set()
        self.defaults = {**defaults, **self.defaults}
        checks.check_options(self.defaults)
        for group in self.param_groups:
            self._complete(group)
        _torch_private.leave_unscaling_to_the_scaler(self)

    def _complete(self, group: dict[str, Any]) -> None:
        for key, value in self.defaults.items():
            group.setdefault(key, value)
        if group["codec"] is None:
            group["codec"] = self.defaults["codec"]
        checks.check_options(group)
        for param in group["params"]:
            if param.requires_grad:
                checks.check_dtype(param, param.dtype, self._label)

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

    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of all gradients together, at any stage. Call it on every rank."""
        return self._sharing.grad_norm(list(dict.fromkeys(self._params())), float(norm_type))

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the global norm, at any stage, and returns that norm. Call it on every rank."""
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm!r}.")
        norm = self.grad_norm(norm_type)
        torch.nn.utils.clip_grads_with_norm_(list(dict.fromkeys(self._params())), max_norm, norm)
        return norm

    @_torch_private.eager
    def state_dict(self) -> dict[str, Any]:
        self._require_whole("state_dict()")
        return self._state_dict(as_shares=False)

    def _state_dict(self, as_shares: bool) -> dict[str, Any]:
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
        return {**super().__getstate__(), "_fp32_params": self._fp32_params}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The torch class in between would look for its own state layout.
        Optimizer.__setstate__(self, state)
        self._sharing, self._stepper = Sharing(), Stepper()

    def _require_whole(self, what: str) -> None:
        if self._sharing.world_size > 1:
            raise RuntimeError(
                f"{what} of a sharded optimizer would hold one rank's state alone. Call "
                "shardq8.save(path, model, optimizer) or trainer.save_checkpoint on every rank."
            )

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _codec(self, param: Tensor, group: Mapping[str, Any]) -> Codec:
        size = group.get("min_8bit_size", self.defaults["min_8bit_size"])
        if param.numel() < size or param in self._fp32_params:
            return FP32
        return codec_named(group.get("codec", self.defaults["codec"]))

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
