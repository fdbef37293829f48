"""Bases for the classes that do not inherit torch's. They hold arguments, and cannot step."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

FLAGS = {"maximize": False, "capturable": False, "foreach": None, "fused": None}
_NOT_NEGATIVE = (
    "lr",
    "eps",
    "weight_decay",
    "momentum",
    "alpha",
    "t_alpha",
    "t_beta3",
    "trust_coefficient",
)


def _defaults(flags: dict[str, Any], **values: Any) -> dict[str, Any]:
    if unknown := flags.keys() - FLAGS.keys():
        raise TypeError(f"The optimizer got an unexpected keyword argument {min(unknown)!r}.")
    if isinstance(values["lr"], Tensor) and values["lr"].numel() != 1:
        raise ValueError("Tensor lr must be 1-element")
    for name in _NOT_NEGATIVE:
        if values.get(name) is not None and not values[name] >= 0:
            raise ValueError(f"Invalid {name} value: {values[name]}")
    return values | FLAGS | flags


def _betas(betas: Any, count: int) -> tuple[float, ...]:
    if not isinstance(betas, list | tuple) or len(betas) != count:
        raise ValueError(f"betas must be {count} numbers, not {betas!r}.")
    for index, beta in enumerate(betas):
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}")
    return tuple(betas)


class Adagrad(Optimizer):
    """No subclass of torch's, since DeepSpeed replaces every such optimizer with a plain one."""

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, torch.optim.Adagrad([torch.zeros(())], *args, **kwargs).defaults)


def declaring(base: type[Optimizer]) -> type[Optimizer]:
    """The class whose constructor names the arguments of `base`."""
    return torch.optim.Adagrad if base is Adagrad else base


class Lion(Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **flags: Any,
    ) -> None:
        super().__init__(
            params, _defaults(flags, lr=lr, betas=_betas(betas, 2), weight_decay=weight_decay)
        )


class AdEMAMix(Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **flags: Any,
    ) -> None:
        mix = {"betas": _betas(betas, 3), "alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(params, _defaults(flags, lr=lr, **mix, eps=eps, weight_decay=weight_decay))


class LAMB(Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        trust_coefficient: float = 1.0,
        trust_clip: bool = False,
        **flags: Any,
    ) -> None:
        adam = {"lr": lr, "betas": _betas(betas, 2), "eps": eps, "weight_decay": weight_decay}
        trust = {"trust_coefficient": trust_coefficient, "trust_clip": trust_clip}
        super().__init__(params, _defaults(flags, **adam, **trust))


class LARS(Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        trust_coefficient: float = 0.02,
        trust_clip: bool = False,
        **flags: Any,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        sgd = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        trust = {"trust_coefficient": trust_coefficient, "trust_clip": trust_clip}
        super().__init__(params, _defaults(flags, **sgd, weight_decay=weight_decay, **trust))
