"""The table of habits. Each returns whatever must come out the same under DDP and shardq8."""

import torch

from tests import ranks

HABITS = {}
UNUSED = {"find_unused_parameters": True}


def habit(stages=(1, 2, 3), tolerance=2e-5):
    def register(function):
        HABITS[function.__name__] = function, stages, tolerance
        return function

    return register


def autocast(enabled=True):
    return torch.autocast(ranks.device().type, torch.bfloat16, enabled)
