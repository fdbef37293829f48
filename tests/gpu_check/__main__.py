"""Checks shardq8 on this machine's GPUs, with no network and no install, and writes one report.

The exit status is 1 if a step failed, and otherwise 2 if any was not run in full.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import measure
from tests import pretend_gpu, ranks
from tests.gpu_check import running, steps

_WAYS = {
    "nccl": "Ranks that outnumber the GPUs share one over NCCL, each posing as a host of its own.",
    "gloo": "Ranks that outnumber the GPUs share one over gloo, since NCCL failed between them.",
}


def connect(report, seconds, **variables):
    """Finds a transport by which ranks can share a GPU. Returns the variable that selects it."""
    attempts = {}
    for way, note in _WAYS.items():
        choice = {ranks.SHARING: way}
        result = running.run(steps.PROBE, time.monotonic() + seconds, **variables, **choice)
        attempts[f"{steps.PROBE.name} over {way}"] = result
        if result.verdict == running.PASSED:
            report.notes.append(note)
            break
    else:
        choice = {ranks.SHARING: "nccl"}  # with enough GPUs, the tests' own errors may say why
    for name, result in attempts.items():
        is_replaced = result.verdict == running.FAILED and report.notes
        report.note(name, result._replace(verdict=running.NOT_RUN) if is_replaced else result)
    return choice


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the steps with these in their name"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--rehearse", action="store_true", help="try the check on a pretend GPU")
    args = parser.parse_args()
    if args.rehearse:
        title, variables = "A rehearsal on one pretend GPU", pretend_gpu.environment(1)
    elif gpus := torch.cuda.device_count():
        title, variables = f"shardq8 on {gpus} x {measure.machine(torch.device('cuda'))}", {}
    else:
        parser.error("torch sees no GPU. With --rehearse the check runs on a pretend one.")
    report, cores = running.Report(args.report, title), len(os.sched_getaffinity(0))

    with tempfile.TemporaryDirectory() as scratch:
        every = steps.phases(scratch, args.rehearse)
        names = [step.name for phase in every for step in phase.steps]
        if unknown := [part for part in args.only if not any(part in name for name in names)]:
            parser.error(f"no step has {unknown[0]!r} in its name. They are: {', '.join(names)}")
        chosen = [[s for s in each.steps if any(p in s.name for p in args.only)] for each in every]
        report.expect([step for each in chosen for step in each])
        # Time that one part does not use goes to the next.
        deadline = time.monotonic() + 2 * (patience := steps.PROBE_SECONDS * args.patience)
        variables |= connect(report, patience, **variables)
        for phase, own in zip(every, chosen, strict=True):
            deadline += phase.seconds * args.patience
            report.run_together(own, deadline, min(phase.most_jobs, cores), **variables)
    status, conclusion = report.conclusion
    print(conclusion, *report.notes, f"The report is in {args.report}", sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
