"""The rules and kernel variants that the tests run over. Each variant costs a build."""

from typing import NamedTuple

import pytest
import torch
from torch import bfloat16, float16, float32

from shardq8.backends.work import Hyper, Variant
from shardq8.codecs import CODECS
from shardq8.rules import Adam, Rule

LR = 2.0**-7  # exact in fp32, so that a tensor learning rate is the same number


class RuleCase(NamedTuple):
    rule: Rule
    oracle: type[torch.optim.Optimizer]
    """An optimizer that does the same, and keeps its state under the slots' names."""
    options: dict


# A new rule is one more line here.
RULES = {
    "adamw": RuleCase(Adam(), torch.optim.AdamW, {"weight_decay": 0.1}),
    "adam": RuleCase(Adam(), torch.optim.Adam, {"weight_decay": 0.1, "maximize": True}),
    "amsgrad": RuleCase(Adam(True), torch.optim.Adam, {"amsgrad": True, "betas": (0.8, 0.9)}),
}


class Case(NamedTuple):
    rule_name: str
    codec_name: str
    weight: torch.dtype = float32
    grad: torch.dtype = float32
    stochastic: bool = False

    @property
    def variant(self):
        rule, codec = RULES[self.rule_name].rule, CODECS[self.codec_name]
        return Variant(rule, codec, self.weight, self.grad, self.stochastic)

    def oracle(self, parameter, lr=LR):
        _, optimizer, options = RULES[self.rule_name]
        return optimizer([parameter], lr=lr, **options)

    def hyper(self, lr=LR, **changes):
        group = self.oracle(torch.zeros(1)).param_groups[0]
        return Hyper(lr, self.variant.rule.hyperparameters(group | changes))

    def __str__(self):
        dtypes = [str(dtype).removeprefix("torch.") for dtype in (self.weight, self.grad)]
        return "-".join([*self[:2], *dtypes, *["stochastic"] * self.stochastic])


ADAMW = Case("adamw", "lattice")
EACH_CODEC = [Case("adamw", codec) for codec in CODECS]
EACH_RULE_AND_CODEC = [Case(rule, codec) for rule in RULES for codec in CODECS]
# Between them: each 16-bit type with each rounding, each codec, and gradients of either width.
HALF_WEIGHTS = [
    Case("adamw", "lattice", bfloat16, bfloat16, stochastic=True),
    Case("adamw", "dynamic", bfloat16, float32),
    Case("adamw", "lattice", float16, float16),
    Case("adamw", "fp32", float16, float32, stochastic=True),
]
# fp32 weights have nothing to round, whatever `stochastic` says.
EACH_DTYPE = [*HALF_WEIGHTS, Case("adamw", "lattice", float32, bfloat16, stochastic=True)]
ALL = [*EACH_RULE_AND_CODEC, *EACH_DTYPE]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=str)
