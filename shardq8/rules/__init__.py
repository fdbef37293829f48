"""Update rules as pure fp32 functions: the specification that the kernels are held to."""

from shardq8.rules.adagrad import Adagrad
from shardq8.rules.adam import Adam, Lamb
from shardq8.rules.ademamix import Ademamix
from shardq8.rules.base import Layerwise, Rule, Slot
from shardq8.rules.lion import Lion
from shardq8.rules.rmsprop import Rmsprop
from shardq8.rules.sgd import Lars, Sgd

__all__ = [
    "Adagrad",
    "Adam",
    "Ademamix",
    "Lamb",
    "Lars",
    "Layerwise",
    "Lion",
    "Rmsprop",
    "Rule",
    "Sgd",
    "Slot",
]
