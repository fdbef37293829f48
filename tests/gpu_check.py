"""Checks shardq8 on this machine's GPUs, with no network and no install, and writes one report.

Without a GPU it runs the same steps on the CPU.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import measure
from tests import programs

PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore")


class Step(NamedTuple):
    name: str
    command: tuple
    seconds: int
    """Its time limit. On a GPU the limits add up to less than 10 minutes."""
    lacking: str | None = None


def _missing(*packages):
    absent = [name for name in packages if not importlib.util.find_spec(name)]
    return f"{absent[0]} is not installed" if absent else None


def _steps(gpus, scratch, brief):
    device, slack = ("cuda", 1) if gpus else ("cpu", 4)
    contract = [f"tests/kernels/test_contract_{part}.py" for part in ("layouts", "overflow")]
    if not brief:
        contract += [
            f"tests/kernels/test_contract_{part}.py" for part in ("values", "controls", "packets")
        ]
    layouts = (*PYTEST, contract[0], "-k", device)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    sanitized = (
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        sanitizer,
        "--error-exitcode=1",
        *layouts,
    )
    no_pytest, no_gpu = _missing("pytest"), None if gpus else "there is no GPU"
    no_sanitizer = None if sanitizer else "compute-sanitizer is not installed"

    ranks = "nccl" if gpus else "strict"
    sharded = [f"tests/distributed/test_{part}.py" for part in ("gradients", "same_bits")]
    sharded.append("tests/checkpoint/test_resharding.py")
    if not brief:
        sharded += [
            f"tests/distributed/test_{part}.py" for part in ("compress", "step_in_backward")
        ]
        sharded.append("tests/engines/test_stage_3.py")
    demo = ("examples/demo.py", "--runs", scratch, "--steps-per-epoch=50")
    if brief:
        demo = (
            "examples/train_lightning.py",
            "--dir",
            scratch,
            "--steps-per-epoch=2",
            "--devices=1",
        )
    models = ("gpt-1m", "--rounds=1") if brief else ("lora", "resnet50", "gpt2", "gpt-300m")
    # torchao would spend the whole time limit compiling.
    peers = () if brief else ("bitsandbytes", "flashoptim")
    speed = ("-m", "benchmarks.speed", "--peers", *peers, "--models", *models)
    streams = ("tests/optim/test_cuda_graphs.py", "tests/test_side_streams.py")
    offload = (*PYTEST, "tests/gpus/test_offload.py")
    return [
        Step("self-checks", (sys.executable, "-m", "shardq8", "check"), 30 * slack),
        Step("contract suite", (*PYTEST, *contract, "-k", device), 100 * slack, no_pytest),
        Step("compute-sanitizer", sanitized, 80, no_gpu or no_pytest or no_sanitizer),
        Step("offload", offload, 40, no_gpu or no_pytest or _missing("safetensors")),
        Step("side streams and graph capture", (*PYTEST, *streams), 30 * slack, no_pytest),
        Step(
            "NCCL" if gpus else "collectives under NCCL's rules",
            (*PYTEST, *sharded, "-k", ranks + (" and clipping" if brief else "")),
            170 * slack,
            no_pytest or _missing("safetensors"),
        ),
        Step("demo", (sys.executable, *demo), 70 * slack, _missing("lightning")),
        Step("benchmark", (sys.executable, *speed), 50 * slack),
    ]


def _run(step):
    if step.lacking:
        return f"not run: {step.lacking}", ""
    with programs.started(*step.command, OMP_NUM_THREADS="2") as process:
        try:
            output, _ = process.communicate(timeout=step.seconds)
        except subprocess.TimeoutExpired as late:
            return f"FAILED: not done after {step.seconds} s", os.fsdecode(late.output or b"")
    if process.returncode or "falls back to the reference" in output:
        return "FAILED", output
    if "pytest" in step.command and not re.search(r"\d+ passed", output):
        return "not run: every test skipped itself", output
    return "passed", output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--brief", action="store_true", help="a sample of each step")
    args = parser.parse_args()
    gpus = torch.cuda.device_count()
    where = measure.machine(torch.device("cuda" if gpus else "cpu"))
    summary, details = [f"# shardq8 on {where}, {gpus} GPUs", ""], []
    with tempfile.TemporaryDirectory() as scratch:
        for step in _steps(gpus, scratch, args.brief):
            start = time.monotonic()
            verdict, output = _run(step)
            summary.append(f"- {step.name}: {verdict} ({time.monotonic() - start:.0f} s)")
            print(summary[-1], flush=True)
            lines = [line for line in output.splitlines() if "it/s" not in line][-80:]
            details += (
                ["", f"## {step.name}", "", *(f"    {line}" for line in lines)] if lines else []
            )
    args.report.parent.mkdir(parents=True, exist_ok=True)
    args.report.write_text("\n".join([*summary, *details, ""]))
    print(f"The report is in {args.report}")
    return int(any("FAILED" in line for line in summary))


if __name__ == "__main__":
    sys.exit(main())
