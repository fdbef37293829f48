"""Ranks that stay alive from test to test. Starting one takes longer than most tests do."""

import contextlib
import gc
import io
import multiprocessing.connection
import os
import time
import warnings
from unittest import mock

import torch

from tests import ranks
from tests.pretend_gpu import races
from tests.strict_collectives import strict_collectives


class KeptRanks:
    """For functions that leave nothing behind in their process. A failure ends those ranks."""

    def __init__(self):
        self._serving = {}

    def run(self, function, size, *args, transport="gloo", timeout=120):
        """As `ranks.run`."""
        key = size, transport
        if key not in self._serving:
            self._serving[key] = _ServingRanks(size, transport)
        try:
            with races.forbidden() as variables:
                return self._serving[key].call(function, args, variables, timeout)
        except BaseException:
            self._serving.pop(key).close()
            raise

    def close(self):
        while self._serving:
            self._serving.popitem()[1].close()


class _ServingRanks:
    def __init__(self, size, transport):
        self._pipes, theirs = zip(*(ranks.CONTEXT.Pipe() for _ in range(size)), strict=True)
        self._stack, is_strict = contextlib.ExitStack(), transport == "strict"
        self.close = self._stack.close
        started = ranks.started(
            _serve, size, (theirs, is_strict), "gloo" if is_strict else transport
        )
        self._processes, self._folder = self._stack.enter_context(started)

    def call(self, function, args, variables, timeout):
        for pipe in self._pipes:
            pipe.send((function, args, variables))
        deadline, results = time.monotonic() + timeout, {}
        ends = [process.sentinel for process in self._processes]
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting + ends, deadline - time.monotonic())
            ranks.require_no_failure(self._folder)
            stuck = [self._pipes.index(pipe) for pipe in waiting]
            assert ready, f"ranks {stuck} were still running after {timeout} s"
            assert set(ends).isdisjoint(ready), [process.exitcode for process in self._processes]
            results |= {pipe: io.BytesIO(pipe.recv_bytes()) for pipe in ready}
        return [torch.load(results[pipe], "cpu", weights_only=False) for pipe in self._pipes]


@contextlib.contextmanager
def _as_new(variables):
    """Keeps one call's variables, warning filters, current GPU and garbage from the next."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with (
        mock.patch.dict(os.environ, variables),
        warnings.catch_warnings(),
        torch.accelerator.device_index(None if ranks.device().index is None else 0),
    ):
        yield
    gc.collect()


def _serve(pipes, is_strict):
    pipe = pipes[int(os.environ["RANK"])]
    while True:
        function, args, variables = pipe.recv()
        with _as_new(variables), strict_collectives() if is_strict else contextlib.nullcontext():
            torch.save(function(*args), result := io.BytesIO())
        pipe.send_bytes(result.getvalue())
