"""Each form of the benchmark of whole steps runs, and a prediction matches a sum by hand."""

import sys

import pytest
import torch

from benchmarks import namespaces, prediction, sharding, step_time
from tests import ranks
from tests.pretend_gpu.timeline import Hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need Linux")
needs_namespaces = pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")
MIB = 1 << 20
FOUR_LAYERS = prediction.Workload([[(512, 512)]] * 4, torch.float32, 2, seconds=12, bucket_mb=1)
"""Each layer has 1 MiB, which is a bucket, and takes 1 s in forward and 2 s in backward."""


def _machine(seconds_per_mib):
    """Only the link takes any time."""
    free = dict.fromkeys(("memory", "bus", "host_memory"), 1e30)
    return Hardware(nvlink=MIB / seconds_per_mib, launch=0, latency=0, **free)


@pytest.mark.parametrize(
    ("name", "passes", "fast", "slow"),
    [
        # A bucket's all-reduce takes 1 s or 3 s. On the fast link only the last one is exposed.
        # The slow one is busy from the first gradient on, which comes after 4 + 2 s.
        ("DDP", 1, 12 + 1, 6 + 4 * 3),
        ("DDP", 2, 12 + 12 + 1, 12 + 6 + 4 * 3),
        # It then broadcasts all 4 MiB, with nothing to hide them.
        ("ZeroRedundancyOptimizer", 1, 13 + 4, 18 + 4 * 3),
    ],
)
def test_a_predicted_step_matches_a_sum_by_hand(name, passes, fast, slow):
    workload = FOUR_LAYERS._replace(passes=passes)
    found = prediction.predict(name, workload, [_machine(1), _machine(3)])
    assert [each.seconds for each in found] == pytest.approx([fast, slow])
    assert [each.busy.total() + each.idle.total() for each in found] == pytest.approx([fast, slow])


def test_a_prediction_is_the_same_each_time():
    workload = FOUR_LAYERS._replace(seconds=1e-3)
    first, second = (
        prediction.predict("stage 3, offload all, overlap", workload, [Hardware()])
        for _ in range(2)
    )
    assert first == second
    # Half of a million fp32 weights: the gradient is read, and the weight and state are updated.
    assert first[0].host_step == pytest.approx(MIB / 2 * 16.06 / Hardware().host_memory, rel=0.01)


def _output(monkeypatch, capsys, benchmark, *options):
    monkeypatch.setattr(sys, "argv", ["benchmark", *options])
    benchmark.main()
    return capsys.readouterr().out


def test_the_predicted_form_says_that_it_is_computed(monkeypatch, capsys):
    monkeypatch.setitem(step_time.MODELS, "gpt2", FOUR_LAYERS.blocks)
    options = ("--model=gpt2", "--passes=2", "--links=PCIe", "--explain", "--contenders=stage 2")
    output = _output(monkeypatch, capsys, step_time, "predicted", *options)
    assert all(part in output for part in ("Computed, not measured", "runs backward"))


@needs_namespaces
def test_the_measured_form_runs_beside_its_prediction(monkeypatch, capsys):
    options = ("--layers=2", "--width=128", "--steps=1", "--check", "--contenders=stage 2, overlap")
    last = _output(monkeypatch, capsys, step_time, "measured", *options).splitlines()[-1]
    assert last.startswith("stage 2, overlap")
    assert len(last.split()) == 3 + 5


@needs_namespaces
def test_the_picture_is_drawn(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("benchmarks.sweep.run", lambda _, cases, __: [(1, 16, 4)] * len(cases))
    options = ("--ranks=2", "--layers=1", "--steps=1", "--contenders=DDP")
    _output(monkeypatch, capsys, sharding, *options, f"--plot={tmp_path / 'picture.png'}")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.nccl
def test_the_form_for_gpus_runs():
    names = ("FSDP2", "stage 2, overlap")
    found = ranks.run(step_time.on_gpus, 2, names, 2, 64, 4, 1, transport="nccl")
    assert [len(seconds) for seconds in found] == [2, 2]
