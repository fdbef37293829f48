"""Ranks that are kept between tests report what fresh ones do, and never outlast a failure."""

import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from tests import programs
from tests.kept_ranks import KeptRanks
from tests.tooling.test_race_finder import read_before_write


@pytest.fixture
def kept():
    yield (ranks := KeptRanks())
    ranks.close()


def _identity():
    return os.getpid(), torch.rand(()).item()


def _misbehave(how):
    if dist.get_rank() == 1:
        {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": lambda: time.sleep(99)}[
            how
        ]()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "(?s)rank 1 failed.*ZeroDivision"),
        ("dies", "None, 3"),
        ("hangs", r"\[.*1\] were still"),
    ],
)
def test_they_are_reused_and_seeded_until_one_fails(kept, how, message):
    first = kept.run(_identity, 2)
    assert kept.run(_identity, 2) == first
    with pytest.raises(AssertionError, match=message):
        kept.run(_misbehave, 2, how, timeout=1 if how == "hangs" else 120)
    assert dict(kept.run(_identity, 2)).keys().isdisjoint(dict(first))


def _changes_its_process():
    found = "CHANGED" in os.environ, torch.cuda.current_device(), len(warnings.filters)
    os.environ["CHANGED"] = "1"
    torch.cuda.set_device(1)
    warnings.filterwarnings("ignore", "anything")
    return found


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")
def test_a_call_leaves_no_variable_filter_or_current_gpu_to_the_next(kept):
    first, second = (kept.run(_changes_its_process, 2, transport="nccl") for _ in range(2))
    assert first == second


def _races(is_safe):
    read_before_write(torch.cuda.Stream(), is_safe)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")
def test_a_race_fails_the_call_that_made_it(kept):
    kept.run(_races, 1, True, transport="nccl")
    with pytest.raises(AssertionError, match="found 1 races"):
        kept.run(_races, 1, False, transport="nccl")


def test_the_quick_tests_exist():
    for line in (programs.ROOT / "tests/quick.txt").read_text().splitlines():
        path, _, name = line.partition("::")
        assert f"def {name.partition('[')[0]}" in (programs.ROOT / path).read_text(), line
