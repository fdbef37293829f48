"""Runs steps against the clock, and keeps the report up to date."""

import concurrent.futures
import os
import subprocess
import tempfile
import threading
import time
from typing import NamedTuple

from tests import programs
from tests.gpu_check import outcomes

PASSED, MEASURED, FAILED, NOT_RUN = "passed", "measured", "FAILED", "not run"
_FALLBACK = "falls back to the reference"


class Step(NamedTuple):
    name: str
    command: tuple
    success: str = PASSED
    """MEASURED for one that gives figures, and has nothing to hold them to."""
    lacking: str | None = None
    """Why it cannot run here."""


class Result(NamedTuple):
    verdict: str
    detail: str = ""
    output: str = ""
    seconds: float = 0.0

    def __str__(self):
        return self.verdict + f": {self.detail}" * bool(self.detail) + f" ({self.seconds:.0f} s)"


def run(step, deadline, **variables):
    start = time.monotonic()
    if step.lacking or start >= deadline:
        return Result(NOT_RUN, step.lacking or "there was no time left")
    problem, output = None, ""
    with tempfile.NamedTemporaryFile() as log:
        variables |= {outcomes.VARIABLE: log.name, "PYTHONUNBUFFERED": "1"}
        try:
            with programs.started(*step.command, **variables) as process:
                output, _ = process.communicate(timeout=deadline - start)
        except subprocess.TimeoutExpired as late:
            problem, output = "it was cut off", os.fsdecode(late.output or b"")
        except (AssertionError, OSError) as error:  # a race on a pretend GPU, or no such program
            problem = str(error)
        tests = outcomes.read(log.name)
    if problem is None and _FALLBACK in output:
        problem = "a kernel fell back to the reference"
    if problem is None and process.returncode and not _only_skipped(process.returncode, tests):
        problem = f"exit status {process.returncode}"
    return Result(*_judged(step, problem, tests), output, time.monotonic() - start)


def _only_skipped(status, tests):
    """Where whole files skip themselves, pytest ends as if it had found no test."""
    return status == 5 and tests.skipped


def _judged(step, problem, tests):
    counts = [f"{tests.passed} of {tests.selected} tests passed"] * bool(tests.selected)
    counts += [f"{tests.failed} failed"] * bool(tests.failed)
    counts += [f"{count} skipped ({reason})" for reason, count in tests.skipped.items()]
    if problem:
        return FAILED, ", ".join([problem, *counts])
    return NOT_RUN if tests.skipped else step.success, ", ".join(counts)


class Report:
    """Its file is rewritten after each step, so it is whole wherever the check is stopped."""

    def __init__(self, path, title):
        self._path, self._title, self._lock = path, title, threading.Lock()
        self.notes, self.results = [], {}
        path.parent.mkdir(parents=True, exist_ok=True)

    def expect(self, steps):
        self.results |= {step.name: Result(NOT_RUN, "the check ended first") for step in steps}
        self._write()

    def note(self, name, result):
        with self._lock:
            self.results[name] = result
            self._write()
            print(f"- {name}: {result}", flush=True)
            if result.verdict in (MEASURED, FAILED):
                print(*_last_lines(result.output, 30), sep="\n", flush=True)

    def run_together(self, steps, deadline, jobs, **variables):
        """Starts the steps in their order, `jobs` at a time, and ends them all at the deadline."""

        def run_and_note(step):
            self.note(step.name, run(step, deadline, **variables))

        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            list(pool.map(run_and_note, steps))

    @property
    def conclusion(self):
        """An exit status, and what it means."""
        verdicts = [result.verdict for result in self.results.values()]
        if failed := verdicts.count(FAILED):
            return 1, f"{failed} of {len(verdicts)} steps FAILED."
        if missing := verdicts.count(NOT_RUN):
            return 2, f"Incomplete: {missing} of {len(verdicts)} steps were not run in full."
        return 0, f"All {len(verdicts)} steps succeeded."

    def _write(self):
        lines = [f"# {self._title}", "", self.conclusion[1], *self.notes, ""]
        lines += [f"- {name}: {result}" for name, result in self.results.items()]
        for name, result in self.results.items():
            if result.output:
                lines += ["", f"## {name}", "", *_last_lines(result.output, 120)]
        draft = self._path.with_name(f"{self._path.name}.partial")
        draft.write_text("\n".join([*lines, ""]))
        draft.replace(self._path)


def _last_lines(output, count):
    """Indented as code, and without progress bars."""
    return [f"    {line}" for line in output.splitlines() if "it/s" not in line][-count:]
