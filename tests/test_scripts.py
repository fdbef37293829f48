"""Keeps the docs' code and the benchmarks working."""

import importlib
import json
import os
import re
import sys

import pytest
import torch

import shardq8
from benchmarks import tasks
from tests import programs, ranks

PAGES = [programs.ROOT / "README.md", *sorted((programs.ROOT / "docs").glob("*.md"))]
_CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _execute(page, folder):
    os.chdir(folder)
    # What a page may take for granted.
    model, tensor = torch.nn.Linear(70, 70), torch.randn(3, 70)
    names = {"torch": torch, "shardq8": shardq8, "model": model, "tensor": tensor}
    names |= {"loss": model(tensor).sum(), "optimizer": shardq8.AdamW8bit(model.parameters())}
    if page.name == "README.md":
        names = {}
    for block in _CODE.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if _CODE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_in_the_docs_runs(page, tmp_path):
    ranks.run(_execute, 1, page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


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
