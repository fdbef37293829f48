"""Carries the races that a process finds to the test that started it."""

import collections
import contextlib
import os
import sys
import tempfile
import traceback
from pathlib import Path

_ROOT = f"{Path(__file__).parent.parent.parent}/"
_expecting = []


@contextlib.contextmanager
def forbidden():
    """Yields variables for new processes, and fails afterwards if any of them found a race."""
    with tempfile.NamedTemporaryFile("r") as log:
        try:
            yield {"PRETEND_RACES": log.name}
        finally:
            found = collections.Counter(log.read().splitlines())
            report = "\n".join(f"{count} x {race}" for race, count in found.most_common(20))
            assert not found, f"The pretend GPU found {found.total()} races:\n{report}"


@contextlib.contextmanager
def expected():
    """Yields a list that takes this process's races, which then fail no test."""
    _expecting.append(found := [])
    try:
        yield found
    finally:
        _expecting.pop()


def note(race):
    race += f", at {running_line('shardq8/') or running_line('tests/') or _scripts_line()}"
    if _expecting:
        _expecting[-1].append(race)
        return
    with open(os.environ.get("PRETEND_RACES", "/dev/stderr"), "a") as log:
        print(race, file=log)


def _scripts_line():
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in ("__main__", "__mp_main__"):
            return f"{frame.f_code.co_filename}:{line}"
    return None


def running_line(folder):
    """The innermost line of one of the project's folders that is running, or None."""
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(_ROOT + folder) and not path.startswith(f"{_ROOT}tests/pretend_gpu/"):
            return f"{path.removeprefix(_ROOT + folder)}:{frame.f_lineno}"
        frame = frame.f_back
    return None
