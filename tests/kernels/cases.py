"""The rules and kernel variants that the tests run over. Each variant costs a build."""

from typing import NamedTuple

import pytest
import torch
from torch import bfloat16, float16, float32, optim

from shardq8.codecs import CODECS
from shardq8.kernels.interface import Hyper, Variant
from shardq8.optim.classes import BY_RULE_NAME
from shardq8.rules import Rule
from shardq8.rules.adagrad import Adagrad
from shardq8.rules.adam import Adam, Lamb
from shardq8.rules.adamax import Adamax
from shardq8.rules.ademamix import Ademamix
from shardq8.rules.lion import Lion
from shardq8.rules.nadam import Nadam
from shardq8.rules.radam import Radam
from shardq8.rules.rmsprop import Rmsprop
from shardq8.rules.sgd import Lars, Sgd
from tests.kernels import papers

LR = 2.0**-7  # exact in fp32, so that a tensor learning rate is the same number


class RuleCase(NamedTuple):
    rule: Rule
    oracle: type[torch.optim.Optimizer]
    """An optimizer that does the same, and keeps its state under the rule's `torch_names`."""
    options: dict
    codecs: tuple[str, ...] = ("lattice", "dynamic", "fp32")
    """Variations on a rule leave out codecs that would show nothing new."""


_DECAY = {"weight_decay": 0.1}
_DECOUPLED = {**_DECAY, "decoupled_weight_decay": True}
_LATTICE, _FP32 = ("lattice", "fp32"), ("fp32",)
# A new class is one more line here, under its family's name. All other tests then find it.
RULES = {
    "adamw": RuleCase(Adam(), optim.AdamW, _DECAY, tuple(CODECS)),
    "adam": RuleCase(Adam(), optim.Adam, {**_DECAY, "maximize": True}),
    "amsgrad": RuleCase(Adam(True), optim.Adam, {"amsgrad": True, "betas": (0.8, 0.9)}),
    "nadam": RuleCase(Nadam(), optim.NAdam, {**_DECAY, "momentum_decay": 0.3}, _LATTICE),
    "radam": RuleCase(Radam(), optim.RAdam, {**_DECOUPLED, "betas": (0.8, 0.9)}, _LATTICE),
    "adamax": RuleCase(Adamax(), optim.Adamax, {**_DECAY, "betas": (0.8, 0.9)}, _LATTICE),
    "sgd": RuleCase(Sgd(), optim.SGD, {**_DECAY, "momentum": 0.9, "dampening": 0.8}),
    "nesterov": RuleCase(Sgd(), optim.SGD, {"momentum": 0.9, "nesterov": True}, _FP32),
    "stateless": RuleCase(Sgd(False), optim.SGD, _DECAY, _FP32),
    "rmsprop": RuleCase(Rmsprop(), optim.RMSprop, _DECAY, _LATTICE),
    "centered": RuleCase(Rmsprop(True, True), optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "adagrad": RuleCase(Adagrad(), optim.Adagrad, {**_DECAY, "lr_decay": 0.1}),
    "lion": RuleCase(Lion(), papers.Lion, _DECAY, _LATTICE),
    "ademamix": RuleCase(Ademamix(), papers.AdEMAMix, {**_DECAY, "t_alpha": 9, "t_beta3": 20}),
    "lamb": RuleCase(Lamb(), papers.LAMB, _DECAY),
    "lars": RuleCase(Lars(), papers.LARS, _DECAY, _LATTICE),
}


ELEMENTWISE = {name: cls for name, cls in BY_RULE_NAME.items() if name != "muon"}
"""The classes that take parameters of any shape. Muon has tests of its own."""


class Case(NamedTuple):
    rule_name: str
    codec_name: str
    weight: torch.dtype = float32
    grad: torch.dtype = float32
    stochastic: bool = False
    corrected: bool = False

    @property
    def variant(self):
        rule, codec = RULES[self.rule_name].rule, CODECS[self.codec_name]
        return Variant(rule, codec, self.weight, self.grad, self.stochastic, self.corrected)

    def oracle(self, parameter, lr=LR):
        _, optimizer, options, _ = RULES[self.rule_name]
        return optimizer([parameter], lr=lr, **options)

    def hyper(self, lr=LR, **changes):
        group = self.oracle(torch.zeros(1)).param_groups[0]
        return Hyper(
            lr, self.variant.rule.hyperparameters(group | changes), group.get("maximize", False)
        )

    def __str__(self):
        dtypes = [str(dtype).removeprefix("torch.") for dtype in (self.weight, self.grad)]
        rounding = ["stochastic"] * self.stochastic + ["corrected"] * self.corrected
        return "-".join([*self[:2], *dtypes, *rounding])


ADAMW = Case("adamw", "lattice")
EACH_CODEC = [Case("adamw", codec) for codec in CODECS]
EACH_RULE_AND_CODEC = [Case(rule, codec) for rule in RULES for codec in RULES[rule].codecs]
# Between them: each 16-bit type with each rounding, each codec, and gradients of either width.
HALF_WEIGHTS = [
    Case("adamw", "lattice", bfloat16, bfloat16, stochastic=True),
    Case("adamw", "dynamic", bfloat16, float32),
    Case("adamw", "lattice", float16, float16),
    Case("adamw", "fp32", float16, float32, stochastic=True),
]
CORRECTED = [
    Case("adamw", "lattice", bfloat16, bfloat16, corrected=True),
    Case("lamb", "fp32", float16, float32, corrected=True),
]
# fp32 weights have nothing to round, whatever `stochastic` says.
EACH_DTYPE = [
    *HALF_WEIGHTS,
    *CORRECTED,
    Case("adamw", "lattice", float32, bfloat16, stochastic=True),
]
LATTICE4 = [
    Case("adamw", "lattice4"),
    Case("adamw", "lattice4", bfloat16, bfloat16, stochastic=True),
]
ALL = [*EACH_RULE_AND_CODEC, *EACH_DTYPE, LATTICE4[1]]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=str)
