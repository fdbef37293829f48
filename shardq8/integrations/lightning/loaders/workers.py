"""What runs inside a DataLoader's workers: they report their generators, and outlive SIGTERM."""

import os
import secrets
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from shardq8._compat.lightning import fetching
from shardq8.integrations.lightning.loaders.generators import Generators, States

Report = States
"""The states of those of a worker's generators that have changed since it started."""

_InitFunction = Callable[[int], None] | None


class WorkerReports:
    """Collects, in the main process, the state of each worker's generators after each batch."""

    def __init__(self, latest: list[Report]) -> None:
        self.latest = list(latest)
        """Each worker's last report, also of batches that the loader has only prefetched."""
        self._unread: list[deque[Report]] | None = None
        self._token = secrets.token_hex(8)
        _listening[self._token] = self

    def settings_for(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """Returns the attributes with which the loader starts workers that go on from `latest`."""
        reporter = _Reporter(loader.worker_init_fn, loader.collate_fn, self._token, self.latest)
        return {"worker_init_fn": reporter.start, "collate_fn": reporter.collate}

    def begin_pass(self, keep_each: bool) -> None:
        self._unread = [deque() for _ in self.latest] if keep_each else None

    def after_next_round(self) -> list[Report]:
        """Returns the reports of one batch from each worker, once all of those have been taken."""
        assert self._unread is not None
        return [reports.popleft() for reports in self._unread]

    def add(self, worker: int, report: Report) -> None:
        self.latest[worker] = report
        if self._unread is not None:
            self._unread[worker].append(report)


_listening: weakref.WeakValueDictionary[str, WorkerReports] = weakref.WeakValueDictionary()


class _Reporter:
    def __init__(
        self, init: _InitFunction, collate: Callable[[Any], Any], token: str, saved: list[Report]
    ) -> None:
        self._init, self._collate, self._token, self._saved = init, collate, token, list(saved)

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        info = get_worker_info()
        assert info is not None
        self._worker = worker
        self._generators = Generators({"dataset": info.dataset, "collate_fn": self._collate})
        self._at_start = self._generators.read_with_process()
        self._generators.write_with_process(self._at_start | self._saved[worker])

    def collate(self, samples: Any) -> "_Parcel":
        batch, now = self._collate(samples), self._generators.read_with_process()
        changed = {key: state for key, state in now.items() if state != self._at_start[key]}
        return _Parcel(batch, self._token, self._worker, changed)


class _Parcel:
    """A batch with a report. Unpickling delivers the report, so the loader gets the plain batch."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(batch: Any, token: str, worker: int, report: Report) -> Any:
    if reports := _listening.get(token):
        reports.add(worker, report)
    return batch


class SigtermShield:
    """Keeps loaders' workers alive through a SIGTERM to the whole job, so that the step can end.

    They cannot simply ignore it, since torch and Python end a worker that lingers with SIGTERM.
    """

    def __init__(self) -> None:
        self._loaders: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._is_up: torch.Tensor | None = None

    def cover(self, loader: object) -> None:
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return
        if self._is_up is None:
            self._is_up = torch.ones((), dtype=torch.bool, device="cpu").share_memory_()
        if not isinstance(loader.worker_init_fn, _Shielded):
            loader.worker_init_fn = _Shielded(loader.worker_init_fn, self._is_up)
            self._loaders.add(loader)

    def close(self) -> None:
        if self._is_up is not None:
            self._is_up.fill_(False)
        for loader in self._loaders:
            if isinstance(loader.worker_init_fn, _Shielded):
                loader.worker_init_fn = loader.worker_init_fn.init


class _Shielded:
    def __init__(self, init: _InitFunction, is_up: torch.Tensor) -> None:
        self.init, self._is_up = init, is_up

    def __call__(self, worker: int) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.init is not None:
            self.init(worker)

    def _on_sigterm(self, *_: object) -> None:
        # Asking takes a lock, which the code that the signal interrupted may hold.
        threading.Thread(target=self._exit_if_dismissed, daemon=True).start()

    def _exit_if_dismissed(self) -> None:
        if not self._is_up or fetching.is_this_worker_dismissed():
            os._exit(0)  # as torch's own handler does when the parent sends the signal
