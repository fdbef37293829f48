"""`make gpu-check` says what ran and what did not, and its own parts work on a pretend GPU."""

import contextlib
import io
import sys
import time

import pytest
import torch

from benchmarks import bandwidth, peak_memory
from tests import programs, ranks
from tests.gpu_check import __main__ as gpu_check
from tests.gpu_check import compiling, probe, running, steps
from tests.gpu_check.running import Report, Step

TESTS = """
import pytest, time
def test_passes(): pass
def test_skips(): pytest.skip("it needs two GPUs")
def test_fails(): assert False
def test_stops(): raise KeyboardInterrupt
"""


def _python(code):
    return sys.executable, "-c", code


def test_only_a_step_whose_tests_all_passed_has_passed(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_none.py").write_text("import pytest; pytest.importorskip('absent')")
    expected = {
        ("some", "passes"): "passed: 1 of 1 tests passed (",
        ("some", "passes or skips"): "not run: 1 of 2 tests passed, 1 skipped (it needs two GPUs)",
        ("some", "skips or fails"): "FAILED: exit status 1, 0 of 2 tests passed, 1 failed, 1 skip",
        ("some", "passes or stops"): "FAILED: exit status 2, 1 of 2 tests passed",
        ("some", "renamed"): "FAILED: exit status 5",
        ("none", ""): "not run: 0 of 1 tests passed, 1 skipped (could not import 'absent'",
    }
    for (file, selection), verdict in expected.items():
        command = (*steps.PYTEST, tmp_path / f"test_{file}.py", "-k", selection)
        options = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = running.run(Step("step", command), time.monotonic() + 200, **options)
        assert str(result).startswith(verdict), result.output


def test_the_report_is_whole_after_each_step(tmp_path):
    report = Report(path := tmp_path / "runs/report.md", "A card")
    first = Step("first", _python("print('42 ms')"), running.MEASURED)
    second = Step("second", _python(f"print(open({str(path)!r}).read())"))
    third = Step("third", (), lacking="a tool is missing")
    report.expect([first, second, third])
    report.run_together([first, second], time.monotonic() + 200, 1)
    midway = report.results["second"].output
    for line in ("- first: measured", "- second: not run: the check ended first", "    42 ms"):
        assert line in midway
    report.run_together([third], time.monotonic() + 200, 1)
    assert "- third: not run: a tool is missing" in path.read_text()
    assert report.conclusion == (2, "Incomplete: 1 of 3 steps were not run in full.")

    late = [Step(name, _python("import time; time.sleep(200)")) for name in ("hangs", "queues")]
    report.run_together(late, time.monotonic() + 1, 1)
    slow = Step("slow", _python("print('shardq8 falls back to the reference')"))
    report.run_together([slow], time.monotonic() + 200, 1)
    for line in ("hangs: FAILED: it was cut off", "queues: not run", "slow: FAILED: a kernel"):
        assert line in path.read_text()
    assert report.conclusion[0] == 1


@pytest.mark.parametrize(
    ("working", "chosen", "status"), [("nccl", "nccl", 0), ("gloo", "gloo", 2), ("", "nccl", 1)]
)
def test_it_says_how_ranks_share_a_gpu(tmp_path, monkeypatch, working, chosen, status):
    code = f"import os; assert os.environ[{ranks.SHARING!r}] == {working!r}"
    monkeypatch.setattr(steps, "PROBE", Step("two ranks", _python(code)))
    report = Report(tmp_path / "report.md", "A card")
    assert gpu_check.connect(report, 200) == {ranks.SHARING: chosen}
    assert report.conclusion[0] == status
    assert (f"share one over {chosen}" in (tmp_path / "report.md").read_text().lower()) == bool(
        working
    )


def test_the_steps_exist_and_fit_in_ten_minutes(tmp_path):
    phases = steps.phases(tmp_path, is_rehearsal=False)
    assert 2 * steps.PROBE_SECONDS + sum(phase.seconds for phase in phases) <= 570
    for step in (step for phase in phases for step in phase.steps):
        for path in (part for part in step.command if str(part).endswith(".py")):
            assert (programs.ROOT / path).exists(), step.name


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="each rank has a GPU here")
def test_two_ranks_that_pose_as_hosts_share_a_gpu(monkeypatch):
    monkeypatch.setenv(ranks.SHARING, "nccl")
    found = ranks.run(probe.exchange, 2, transport="nccl")
    assert found == ["cuda:0 over nccl"] * 2


def _printed(main, *arguments):
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main()
    return output.getvalue()


def _speed():
    assert "2 kernels are in the cache" in _printed(compiling.main, "--brief")
    bandwidth.SHAPES["gpt-1m"] = [(64, 128)]
    return _printed(bandwidth.main, "--model=gpt-1m", "--steps=1", "--dtypes=fp32")


@pytest.mark.nccl
def test_it_compiles_ahead_and_times_every_contender():
    (table,) = ranks.run(_speed, 1, transport="nccl")
    assert all(name in table for name in (*bandwidth.CONTENDERS, "of the bus"))
    assert bandwidth.moved_bytes("torch fused", 4, 8) == 28, "the known figure for fp32 Adam"


@pytest.mark.nccl
def test_peak_memory_is_measured_for_each_setting_of_the_plan():
    (_, settings), _ = ranks.run(peak_memory.compare, 2, 64, transport="nccl", timeout=300)
    peaks = {name: peak for name, _, peak in settings}
    assert peaks["DDP"] > peaks["stage 1"] > peaks["stage 3"] > 32 * 64 * 64
