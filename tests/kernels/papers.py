"""The rules that torch.optim lacks, written from their papers, for any float type."""

import math
from typing import ClassVar

import torch


class Paper(torch.optim.Optimizer):
    DECOUPLED = False

    def __init__(self, params, **options):
        super().__init__(params, {"weight_decay": 0.0, **self.DEFAULTS, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update({name: torch.zeros_like(weight) for name in self.NAMES}, step=0)
                state["step"] = int(state["step"]) + 1
                change = self.change(weight, weight.grad, state, group)
                if self.DECOUPLED:
                    weight *= 1 - group["lr"] * group["weight_decay"]
                weight -= group["lr"] * change


def _adam_terms(grad, state, group):
    (beta1, beta2), step = group["betas"][:2], state["step"]
    m = state["exp_avg"].lerp_(grad, 1 - beta1) / (1 - beta1**step)
    v = state["exp_avg_sq"].lerp_(grad**2, 1 - beta2) / (1 - beta2**step)
    return m, v.sqrt() + group["eps"]


def _decayed(direction, weight, group):
    return direction + group["weight_decay"] * weight if group["weight_decay"] else direction


def _trusted(weight, direction, group):
    """The papers do not say what an infinite weight means. Here it counts for nothing."""
    weight_norm, direction_norm = (each[each.isfinite()].norm() for each in (weight, direction))
    if not (weight_norm and direction_norm):
        return direction
    ratio = group["trust_coefficient"] * weight_norm / direction_norm
    return direction * (ratio.clamp(max=1) if group["trust_clip"] else ratio)


class Lion(Paper):
    NAMES, DECOUPLED = ("exp_avg",), True
    DEFAULTS: ClassVar = {"lr": 1e-4, "betas": (0.9, 0.99)}

    def change(self, weight, grad, state, group):
        sign = state["exp_avg"].lerp(grad, 1 - group["betas"][0]).sign()
        state["exp_avg"].lerp_(grad, 1 - group["betas"][1])
        return sign


class AdEMAMix(Paper):
    NAMES, DECOUPLED = ("exp_avg", "exp_avg_sq", "exp_avg_slow"), True
    DEFAULTS: ClassVar = {
        "lr": 1e-3,
        "betas": (0.9, 0.999, 0.9999),
        "alpha": 5.0,
        "eps": 1e-8,
        "t_alpha": None,
        "t_beta3": None,
        "weight_decay": 0.01,
    }

    def change(self, weight, grad, state, group):
        (beta1, _, beta3), step = group["betas"], state["step"]
        alpha = group["alpha"] * min(step / (group["t_alpha"] or 1), 1)
        first, last = (math.log(0.5, beta) for beta in (beta1, beta3))
        half_life = first + (last - first) * min(step / (group["t_beta3"] or 1), 1)
        slow = state["exp_avg_slow"].lerp_(grad, 1 - 0.5 ** (1 / half_life))
        m, denominator = _adam_terms(grad, state, group)
        return (m + alpha * slow) / denominator


class LAMB(Paper):
    NAMES = ("exp_avg", "exp_avg_sq")
    DEFAULTS: ClassVar = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "trust_coefficient": 1.0,
        "trust_clip": False,
    }

    def change(self, weight, grad, state, group):
        m, denominator = _adam_terms(grad, state, group)
        return _trusted(weight, _decayed(m / denominator, weight, group), group)


class LARS(Paper):
    NAMES = ("momentum_buffer",)
    DEFAULTS: ClassVar = {
        "lr": 1e-3,
        "momentum": 0.9,
        "dampening": 0.0,
        "nesterov": False,
        "trust_coefficient": 0.02,
        "trust_clip": False,
    }

    def change(self, weight, grad, state, group):
        buffer = state["momentum_buffer"].mul_(group["momentum"])
        return _trusted(weight, buffer.add_(_decayed(grad, weight, group)), group)
