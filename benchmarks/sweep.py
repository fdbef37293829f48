"""Runs many independent cases, one thread each, and keeps what has finished."""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.flags import positive, writable

_CONTEXT = multiprocessing.get_context("spawn")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=positive, default=2, help="runs at a time")
    parser.add_argument(
        "--log", type=writable, help="gains a line of JSON per run. Runs in it are not repeated."
    )


def _start_worker() -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    torch.set_num_threads(1)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _finished(log: Path | None) -> dict[str, Any]:
    results = {}
    for line in log.read_text().splitlines() if log and log.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):  # a kill may cut a line short
            case, result = json.loads(line)
            results[json.dumps(case)] = result
    return results


def run(function: Callable[[Any], Any], cases: Sequence[Any], args: argparse.Namespace) -> list:
    """Each case's result, as it reads back from JSON."""
    results = _finished(args.log)
    due = [case for case in cases if json.dumps(case) not in results]
    with ProcessPoolExecutor(args.jobs, _CONTEXT, _start_worker) as pool:
        for count, (case, result) in enumerate(zip(due, pool.map(function, due), strict=True), 1):
            results[json.dumps(case)] = json.loads(json.dumps(result))
            print(f"Finished {count} of {len(due)} runs", file=sys.stderr, flush=True)
            if args.log:
                with args.log.open("a") as log:
                    log.write(f"\n{json.dumps([case, result])}")
    return [results[json.dumps(case)] for case in cases]
