"""Every habit gives DDP's result at every stage."""

import functools
import os

import torch

from tests.parallel.fsdp import harness
from tests.parallel.fsdp.habits import HABITS


def _compare(function, stage, tolerance, expected):
    if not expected:
        expected.append(harness.snapshot(function(harness.Job(0))))
    found = harness.snapshot(function(harness.Job(stage)))
    torch.testing.assert_close(found, expected[0], atol=tolerance, rtol=tolerance)


def _all_habits(stages):
    """HABIT=word in the environment runs only the habits with that word in their names."""
    harness.quieten()
    cases = []
    for name, (function, its_stages, tolerance) in HABITS.items():
        expected = []
        for stage in sorted(set(stages) & set(its_stages)):
            compare = functools.partial(_compare, function, stage, tolerance, expected)
            cases += [(f"{name} at stage {stage}", compare)] * (os.getenv("HABIT", "") in name)
    return harness.failures(cases)


def test_every_habit_gives_ddps_result(on_devices):
    harness.require_none(on_devices(_all_habits, 2, (1, 2, 3), timeout=400))
