"""Keeps the benchmarks working."""

import importlib
import json
import sys

import pytest

from benchmarks import tasks
from tests import programs, ranks


def test_the_speed_benchmark_writes_json_and_a_plot(tmp_path):
    options = ("--models=gpt-1m", "--dtypes=fp32", "--rounds=1", "--peers=bitsandbytes")
    outputs = ("--json", tmp_path / "a.json", "--plot", tmp_path / "a.png")
    ranks.run_script("benchmarks/speed.py", 1, *options, *outputs)
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert {row["contender"] for row in results} >= {"torch fused", "lattice", "bitsandbytes"}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def benchmark(monkeypatch, capsys):
    """Runs one that works in other processes, which it gets from the tests' quick server."""

    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        importlib.import_module(f"benchmarks.{name}").main()
        return "".join(reversed(capsys.readouterr()))

    monkeypatch.setattr("benchmarks.sweep._CONTEXT", ranks.CONTEXT)
    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ("sharding", "--ranks=2", "--layers=1", "--steps=1", "--contenders", "stage 2"),
            "stage 2",
        ),
        (("host_cost", "--models=gpt2", "--ranks=2", "--rounds=1"), "FSDP2"),
        (("muon", "codecs", "--steps=5"), "linear, 32"),
        (("muon", "quality", "--steps=2", "--seeds=1"), "difference"),
        (("muon", "speed", "--steps=1", "--layers=2", "--width=64"), "Muon, stage 2"),
        (("checkpoints", "--millions=1"), "background"),
        (("quality", "--tasks", "lm", "digits", "--steps=2", "--seeds=1"), "bitsandbytes"),
        (("ablation", "--steps=2", "--lr=0.01", "--eps=1e-8", "--betas=0.9,0.99"), "+ lattice"),
    ],
)
def test_a_benchmark_runs(benchmark, arguments, expected):
    assert expected in benchmark(*arguments)


def test_a_sweep_continues_from_its_log_unless_the_text_has_changed(benchmark, tmp_path):
    text, log = tmp_path / "text", tmp_path / "log"
    options = ("--tasks=lm", "--states=lattice", "--steps=2", "--seeds=1", "--jobs=1")
    command = ("quality", *options, "--text", text, "--log", log)
    text.write_text((programs.ROOT / "LICENSE").read_text())
    first = benchmark(*command)
    log.write_text(log.read_text()[:-9])
    second = benchmark(*command)
    assert "1 of 1 runs" in second
    assert first.partition("Final")[2] == second.partition("Final")[2] != ""
    text.write_text(text.read_text().upper())
    tasks.corpus.cache_clear()
    assert "2 of 2 runs" in benchmark(*command)
