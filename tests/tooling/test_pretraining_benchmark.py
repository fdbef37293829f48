"""The benchmark that trains from scratch runs, and never shows a model the same window twice."""

import re
import sys

import pytest
import torch

from benchmarks import corpus, pretraining
from tests import programs

TEXT = programs.ROOT / "LICENSE"
SMALL = pretraining.Setup(width=32, depth=1, vocabulary=300, length=8, batch=4, steps=4, held_out=8)


@pytest.fixture
def benchmark(monkeypatch, capsys):
    def run(*options):
        small = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL._asdict().items()]
        monkeypatch.setattr(sys, "argv", ["pretraining", f"--text={TEXT}", *small, *options])
        pretraining.main()
        return capsys.readouterr().out

    # A worker would need seconds to start a server of its own for the ranks of `compress`.
    monkeypatch.setattr("benchmarks.sweep.run", lambda train, cases, _: list(map(train, cases)))
    return run


def test_every_state_trains_on_the_same_batches(benchmark):
    states = [state for state in pretraining.STATES if state not in ("fp32", "lattice4")]
    output = benchmark("--seeds=1", "--states", *states)
    gaps = dict(re.findall(r"^(\w+) .* ([+-]\d\.\d+)$", output, re.MULTILINE))
    assert list(gaps) == states
    assert all(abs(float(gap)) < 0.002 for gap in gaps.values()), output


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--steps=1000", "would repeat its text"),
        ("--vocabulary=50000", "gives a vocabulary of"),
        ("--batch=3", "cannot be odd"),
        ("--held-out=1", "must fill a batch"),
    ],
)
def test_a_run_that_cannot_be_done_as_asked_is_refused(benchmark, capsys, option, message):
    with pytest.raises(SystemExit):
        benchmark(option)
    assert message in capsys.readouterr().err


def test_no_window_is_seen_twice_even_in_a_text_that_repeats_itself(tmp_path):
    for index in range(12):  # one paragraph each, so that only equal windows can give them away
        (tmp_path / f"{index}.txt").write_text(f"{index} " + TEXT.read_text().replace("\n", " "))
    train, held_out = corpus.windows(tmp_path, 300, 8)
    everything = corpus.batches(train, len(train), 1, seed=0).flatten(0, 1)
    seen = torch.cat([everything, held_out])
    assert len(held_out) > 0
    assert len(seen.unique(dim=0)) == len(seen)
    with pytest.raises(ValueError, match="would repeat"):
        corpus.batches(train, len(train) + 1, 1, seed=0)


def test_whole_files_are_held_out_and_no_paragraph_is_kept_twice(tmp_path):
    for index in range(12):
        (tmp_path / f"{index:02}.txt").write_text(f"start {index}\n\nshared\n\nend {index}")
    train, held_out = corpus.read(tmp_path)
    assert held_out == ["start 0\n\nshared\n\nend 0\n\n", "start 10\n\nend 10\n\n"]
    assert train == [f"start {index}\n\nend {index}\n\n" for index in (*range(1, 10), 11)]
