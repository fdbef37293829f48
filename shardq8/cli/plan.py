"""Compute a model's memory per rank under each setting, and name the least lossy that fits."""

import argparse
import json
import math
import textwrap
from collections import Counter
from typing import Any

from shardq8._text import format_bytes, format_table
from shardq8.checkpoint.store.location import Location
from shardq8.cli import estimate, quantities, reading, weights
from shardq8.cli.estimate import DDP, OURS, STAGE_3, Blocks, Job, Setting

_ITEMSIZES = {"fp32": 4, "bf16": 2, "fp16": 2}
_MIXED = ("bf16-mixed", "16-mixed")
"""These are Lightning's names for fp32 weights under autocast."""
_TRAINABLE = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}
_COSTS = {
    "step_in_backward": "step_in_backward rules out clipping by the global norm and loss scaling, "
    "and saves no memory under gradient accumulation.",
    "offload": "offload is slower, since data crosses the bus in every step.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="a parameter count like 7B, a safetensors file, a Hugging Face folder or a checkpoint",
    )
    parser.add_argument("--memory", required=True, help="of one card, like 24GB or 80GiB")
    parser.add_argument("--ranks", type=int, default=1, help="how many cards (default: 1)")
    parser.add_argument(
        "--dtype",
        type=quantities.dtype_name,
        choices=[*_ITEMSIZES, *_MIXED],
        help="of the weights, or mixed for fp32 under autocast (default: the file's, or else fp32)",
    )
    parser.add_argument("--host-memory", help="of one machine, like 128GB (default: enough)")
    parser.add_argument(
        "--ranks-per-host", type=int, default=8, help="the most cards in one machine (default: 8)"
    )
    parser.add_argument(
        "--clips",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether the job clips gradients by their global norm, as most do",
    )
    parser.add_argument(
        "--master-weights", action="store_true", help="keep 16-bit weights exact to 32 bits"
    )
    parser.add_argument(
        "--accumulates", action="store_true", help="a step adds up the gradients of several batches"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    reading.add_trust(parser)


def run(arguments: argparse.Namespace) -> int:
    card = quantities.memory_bytes(arguments.memory, "--memory")
    if not 1 <= arguments.ranks <= estimate.MOST_RANKS:
        raise ValueError(f"--ranks must be from 1 to {estimate.MOST_RANKS}, not {arguments.ranks}.")
    if arguments.ranks_per_host < 1:
        raise ValueError(f"--ranks-per-host must be at least 1, not {arguments.ranks_per_host}.")
    host = arguments.host_memory and quantities.memory_bytes(arguments.host_memory, "--host-memory")
    is_mixed = arguments.dtype in _MIXED
    counts, largest, blocks = _model(arguments, "fp32" if is_mixed else arguments.dtype)
    size = sum(count * _ITEMSIZES[dtype] for dtype, count in counts.items())
    scales_loss = "fp16" in counts or arguments.dtype == "16-mixed"
    job = Job(counts.total(), size, largest, arguments.ranks, card, scales_loss, is_mixed)
    given = ("clips", "ranks_per_host", "master_weights", "accumulates")
    job = job._replace(host=host, blocks=blocks, **{name: vars(arguments)[name] for name in given})
    dtypes = [dtype for dtype, _ in counts.most_common()]
    print(json.dumps(_report(job, dtypes), indent=2) if arguments.json else _as_text(job, dtypes))
    return 0


def _model(arguments: argparse.Namespace, chosen: str | None) -> tuple[Counter[str], int, Blocks]:
    """Returns the number of parameters in each dtype, the bytes of the largest, and the blocks."""
    if count := quantities.parameter_count(arguments.model):
        return Counter({chosen or "fp32": count}), 0, Blocks()
    location = Location.of(arguments.model)
    found = [weight for weight in weights.read(location, arguments.trust) if weight.numel]
    floats = [weight for weight in found if weight.dtype.startswith(("F", "BF"))]
    # Integers are masks and counters, unless matrices of them outweigh the rest.
    packed = sum(w.numel for w in found if w.dtype.startswith(("I", "U")) and len(w.shape) > 1)
    if not floats or packed > sum(weight.numel for weight in floats):
        cause = "quantized weights, whose shapes may be packed" if packed else "no model's weights"
        raise ValueError(f"{location} holds {cause}. Pass the number of parameters, like 7B.")
    counts, sizes = Counter[str](), Counter[str]()
    for weight in floats:
        if (dtype := chosen or _TRAINABLE.get(weight.dtype)) is None:
            raise ValueError(
                f"{weight.name!r} in {location} is {weight.dtype}, which shardq8 does not train. "
                "Pass the --dtype that you will train in."
            )
        counts[dtype] += weight.numel
        sizes[weight.name] += weight.numel * _ITEMSIZES[dtype]
    in_blocks, total = list(weights.block_sizes(sizes)), sizes.total()
    blocks = Blocks(len(in_blocks), max(in_blocks, default=0) / total, 1 - sum(in_blocks) / total)
    return counts, max(sizes.values()), blocks


def _line(job: Job, setting: Setting | None) -> str | None:
    if setting is None or (options := setting.options(job)) is None:
        return None
    # JSON quotes a string as the docs do.
    values = {k: json.dumps(v) if isinstance(v, str) else v for k, v in options.items()}
    return f"ShardQ8Strategy({', '.join(f'{key}={value}' for key, value in values.items())})"


def _report(job: Job, dtypes: list[str]) -> dict[str, Any]:
    return {
        "parameters": job.parameters,
        "dtypes": dtypes,
        "autocast": job.autocast,
        "weight_bytes": job.weight_bytes,
        "largest_bytes": job.largest_bytes or None,
        "ranks": job.ranks,
        "memory_bytes": job.card,
        "host_memory_bytes": job.host,
        "clips": job.clips,
        "master_weights": job.master_weights,
        "accumulates": job.accumulates,
        "blocks": job.blocks.number,
        "gathered_bytes": round(job.blocks.gathered * job.weight_bytes),
        "bucket_bytes": job.bucket_bytes,
        "settings": [
            {
                "name": setting.name,
                "options": setting.options(job),
                "device_bytes": setting.device_bytes(job),
                "host_bytes": setting.host_bytes(job),
                "machine_bytes": setting.machine_bytes(job),
                "left_bytes": job.card - setting.device_bytes(job),
                "fits": setting.fits(job),
                "fewest_ranks": estimate.fewest_ranks(job, setting),
            }
            for setting in (DDP, *OURS)
        ],
        "strategy": _line(job, estimate.first_that_fits(job)),
    }


def _as_text(job: Job, dtypes: list[str]) -> str:
    facts = [
        ("parameters", f"{job.parameters:,} in {' and '.join(dtypes)}"),
        ("ranks", f"{job.ranks}, with {format_bytes(job.card)} each"),
    ]
    rows = [["setting", "on the card", "left for activations", "on each host", "fits"]]
    for setting in (DDP, *OURS):
        size, host = setting.device_bytes(job), setting.machine_bytes(job)
        verdict = "yes" if setting.fits(job) else "tight" if size < job.card else "no"
        verdict = "no" if job.host and host > job.host else verdict
        sizes = [format_bytes(n) if n > 0 else "-" for n in (size, job.card - size, host)]
        rows.append([setting.name, *sizes, verdict])
    bucket = format_bytes(job.bucket_bytes)
    largest = (
        f"and the largest parameter's gradient of {format_bytes(job.largest_bytes)}"
        if job.largest_bytes
        else "but not the largest parameter's gradient, for which you must pass the model's file"
    )
    blocks = (
        f"from the file's {job.blocks.number} blocks and the {job.blocks.outside:.1%} outside them"
        if job.largest_bytes
        else f"which suits a model of {job.blocks.number} blocks"
    )
    notes = (
        f"Computed for one rank, with AdamW on every parameter. It counts buckets in flight of "
        f"{bucket} each, {largest}. For the blocks that stage 3 has gathered it counts "
        f"{job.blocks.gathered:.1%} of the weights, {blocks}. A setting fits "
        f"if it leaves {estimate.HEADROOM:.0%} of the card, and of any --host-memory."
    )
    parts = [format_table(facts, text_columns=2), format_table(rows), textwrap.fill(notes, 80)]
    if job.autocast:
        parts.append(
            "It counts autocast's 16-bit copy of the weights, which stage 3 makes only of those\n"
            "outside its blocks."
        )
    if job.correction_bytes and job.accumulates:
        parts.append("With master_weights, stages 2 and 3 add up their gradients in fp32.")
    if job.needs_loss_scaling:
        parts.append("fp16 needs loss scaling, which rules out stepping in backward.")
    chosen = estimate.first_that_fits(job)
    return "\n\n".join([*parts, _advice(job, chosen) if chosen else _ways_out(job)])


def _advice(job: Job, chosen: Setting) -> str:
    lines = ["The least lossy strategy that fits:", f"  {_line(job, chosen)}"]
    lines += [
        textwrap.fill(cost, 80)
        for key, cost in _COSTS.items()
        if key in (chosen.options(job) or ())
    ]
    on_the_card = estimate.first_that_fits(job, (each for each in OURS if not each.offload))
    if (unclipped := estimate.first_that_fits(job._replace(clips=False))) != chosen:
        lines += [
            "If you do not clip by the global norm (--no-clips):",
            f"  {_line(job, unclipped)}",
        ]
    if on_the_card not in (None, chosen):
        lines += ["Without offload, but with lossier state:", f"  {_line(job, on_the_card)}"]
    return "\n".join(lines)


def _ways_out(job: Job) -> str:
    ways = []
    largest = job.largest_bytes * 2 * job.parameters // job.weight_bytes
    halved = job._replace(
        weight_bytes=2 * job.parameters,
        largest_bytes=largest,
        needs_loss_scaling=False,
        autocast=False,
    )
    if halved != job and (setting := estimate.first_that_fits(halved)):
        ways.append(f"bf16 weights, with {_line(halved, setting)}")
    if ranks := estimate.fewest_ranks(job, STAGE_3):
        ways.append(f"{_line(job, STAGE_3)} on {ranks} ranks or more")
    elif ranks := estimate.fewest_ranks(halved, STAGE_3):
        ways.append(f"bf16 weights, with {_line(halved, STAGE_3)} on {ranks} ranks or more")
    if job.host and (setting := estimate.first_that_fits(job._replace(host=None))):
        least = math.ceil(setting.machine_bytes(job) / (1 - estimate.HEADROOM) / 2**30)
        ways.append(f"{least} GiB of host memory or more, with {_line(job, setting)}")
    ways.append(f"cards of {estimate.smallest_card(job) >> 30} GiB or more")
    return "\n  ".join(["No strategy fits. Any of these would:", *ways])
