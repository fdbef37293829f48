"""A pytest plug-in that notes each test's outcome at once, so a step that is cut off has counts."""

import collections
import json
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "GPU_CHECK_OUTCOMES"


class Outcomes(NamedTuple):
    selected: int
    passed: int
    failed: int
    skipped: collections.Counter
    """By reason."""


def read(path):
    notes = list(map(json.loads, Path(path).read_text().splitlines()))
    skipped = collections.Counter(detail for kind, detail in notes if kind == "skipped")
    counts = (len({d for kind, d in notes if kind == each}) for each in ("passed", "failed"))
    return Outcomes(sum(detail for kind, detail in notes if kind == "selected"), *counts, skipped)


def _note(kind, detail):
    with open(os.environ[VARIABLE], "a") as log:
        print(json.dumps([kind, detail]), file=log)


def pytest_collection_finish(session):
    _note("selected", len(session.items))


def pytest_collectreport(report):
    if report.skipped:  # a whole file
        _note("selected", 1)
        pytest_runtest_logreport(report)


def pytest_runtest_logreport(report):
    if report.skipped:
        reason = getattr(report, "wasxfail", None)
        _note("skipped", report.longrepr[2].removeprefix("Skipped: ") if reason is None else reason)
    elif report.failed or report.when == "call":
        _note(report.outcome, report.nodeid)
