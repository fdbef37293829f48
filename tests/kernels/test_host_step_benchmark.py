"""Keeps benchmarks/host_step.py working, without the minutes that building CPUAdam takes."""

import re
import sys

from benchmarks import host_step
from shardq8.kernels import compiler


def test_it_reports_the_bytes_moved_and_the_limits(monkeypatch, capsys):
    native = compiler.instruction_set()
    options = ["--weights=262144", "--rounds=1", "--no-deepspeed", f"--instruction-sets={native}"]
    monkeypatch.setattr(sys, "argv", ["host_step", *options])
    host_step.main()
    rows = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    assert {row[1]: (row[3], row[5]) for row in rows if row[0] == native} == {
        "torch fused, fp32": ("28.00", "1.00"),
        "torch fused, bf16": ("14.00", "2.00"),
        "default": ("10.06", "2.78"),
        "master_weights": ("14.06", "1.99"),
        "lattice4": ("8.25", "3.39"),
    }
