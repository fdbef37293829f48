"""Show versions and each device's back end, and run the kernels' self-checks."""

import argparse
import importlib.metadata
import platform
import textwrap

import torch

from shardq8 import kernels
from shardq8._text import format_table, printable
from shardq8._version import __version__
from shardq8.codecs import codecs_for
from shardq8.kernels import cache
from shardq8.kernels.interface import NATIVE_DTYPES, BackendError, Variant
from shardq8.optim.classes import BY_RULE_NAME
from shardq8.optim.optimizer import family_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="check every rule, not AdamW alone")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if any device would fall back to the reference kernels."""
    rows = [("shardq8", __version__), ("python", platform.python_version())]
    rows += [(name, _version(name)) for name in ("torch", "lightning", "ninja")]
    print(format_table([*rows, ("kernel cache", cache.directory())], text_columns=2))

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    rules = list(BY_RULE_NAME) if arguments.all else ["adamw"]
    results = [_check_device(device, rules) for device in (torch.device("cpu"), *gpus)]
    if not gpus:
        reason = "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA"
        print(f"\ncuda: not used, because {reason}")
    return 0 if all(results) else 1


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _check_device(device: torch.device, rules: list[str]) -> bool:
    try:
        description = kernels.FUSED[device.type].describe(device)
    except BackendError as error:
        print(f"\n{device}: the slow reference back end, because {printable(error)}")
        return False
    print(f"\n{device}: the fused {device.type} back end ({printable(description)})")
    failures: dict[str, None] = {}
    for name in rules:
        cls = BY_RULE_NAME[name]
        rule = family_of(cls).rule(cls([torch.zeros(1, 1)]).defaults)
        for codec in codecs_for(rule):
            verdicts = []
            for dtype, dtype_name in NATIVE_DTYPES.items():
                try:
                    variant = Variant(rule, codec, dtype, dtype, dtype != torch.float32)
                    kernels.fused_kernel(variant, device)
                    verdicts.append(f"{dtype_name} ok")
                except BackendError as error:
                    verdicts.append(f"{dtype_name} FAILED")
                    failures[str(error)] = None
            print(f"  self-check {name:9}{codec.name:9}{', '.join(verdicts)}", flush=True)
    for cause in list(failures)[:1]:
        lines = "\n".join(map(printable, cause.splitlines()))
        print("  What failed falls back to the slow reference back end, because")
        print(textwrap.indent(lines, "    "))
    return not failures
