"""Runs many independent cases, one thread each, and keeps what has finished."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.tasks import positive


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=positive, default=2, help="runs at a time")
    parser.add_argument(
        "--log", type=Path, help="gains a line of JSON for each run. Runs in it are not repeated."
    )


def run(function: Callable[[Any], Any], cases: Sequence[Any], args: argparse.Namespace) -> list:
    """Each case's result, as it reads back from JSON."""
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    results = {json.dumps(case): result for case, result in map(json.loads, lines)}
    due = [case for case in cases if json.dumps(case) not in results]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, context, torch.set_num_threads, (1,)) as pool:
        for count, (case, result) in enumerate(zip(due, pool.map(function, due), strict=True), 1):
            results[json.dumps(case)] = json.loads(json.dumps(result))
            print(f"Finished {count} of {len(due)} runs", file=sys.stderr, flush=True)
            if args.log:
                with args.log.open("a") as log:
                    print(json.dumps([case, result]), file=log)
    return [results[json.dumps(case)] for case in cases]
