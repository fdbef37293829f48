"""Trains a language model from scratch with each kind of state, on text that it never repeats."""

import argparse
import functools
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardq8
from benchmarks import corpus, sweep, tasks
from benchmarks.flags import positive
from benchmarks.quality import _optimizer
from examples.tiny_lm import TinyLM
from shardq8._text import format_table
from shardq8.optim.options import MIN_8BIT_SIZE
from tests import ranks

STATES = ("fp32", "lattice", "lattice4", "dynamic", "compress", "control")
RANKS = 2
_A_WEEK = 7 * 24 * 3600


class Setup(NamedTuple):
    width: int = 160
    depth: int = 2
    vocabulary: int = 8192
    length: int = 32
    batch: int = 8
    steps: int = 600
    held_out: int = 1024
    lr: float = 1e-3
    device: str = "cpu"


_HELP = {
    "width": "of the model: a multiple of 32",
    "depth": "in transformer blocks",
    "vocabulary": "in tokens, at least 256",
    "length": "of each window of text, in tokens",
    "batch": "windows per step, over all ranks",
    "steps": "of each run",
    "held_out": "the most windows that the final loss is measured on",
    "lr": "the peak learning rate",
    "device": "such as cuda",
}


class Case(NamedTuple):
    state: str
    seed: int
    setup: Setup
    tokens_crc32: int
    """So that a log does not answer for a text that has changed."""


def language_model(setup: Setup) -> nn.Module:
    model = TinyLM(setup.width, setup.depth, setup.length)
    model.embedding = nn.Embedding(setup.vocabulary, setup.width)
    model.head[-1] = nn.Linear(setup.width, setup.vocabulary)
    # As in GPT-2. At torch's default of 1 the updates, and so their errors, would hardly count.
    for table in (model.embedding.weight, model.positions):
        nn.init.normal_(table, std=0.02)
    return model


def round_without_blocks(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """The control: stores AdamW's state as `dynamic` does, but with one scale for each tensor."""
    for param, state in optimizer.state.items():
        for name, signed in (("exp_avg", True), ("exp_avg_sq", False)):
            if param.numel() >= MIN_8BIT_SIZE and state[name].isfinite().all():
                packed = shardq8.quantize(state[name], "dynamic", signed=signed, block_size=None)
                if not signed:
                    # `dynamic` never rounds a second moment to zero. Without that, runs diverge.
                    packed.codes.clamp_(min=(state[name] > 0).to(torch.uint8))
                state[name] = shardq8.dequantize(packed)


def _held_out_batches(windows: corpus.Windows, setup: Setup) -> Tensor:
    count = min(setup.held_out, len(windows.held_out)) // setup.batch
    if not count:
        raise ValueError(
            f"--held-out is {setup.held_out} and the held-out files have {len(windows.held_out)} "
            f"windows. Both must fill a batch of {setup.batch}."
        )
    return corpus.batches(windows.held_out, count, setup.batch, seed=0)


def _train(tokens: Path, case: Case) -> float:
    setup, sharded = case.setup, case.state == "compress"
    device = ranks.device() if sharded else setup.device
    windows = corpus.Windows(*torch.load(tokens, mmap=True))
    batches = corpus.batches(windows.train, setup.steps, setup.batch, case.seed)
    held_out = _held_out_batches(windows, setup)
    torch.manual_seed(case.seed)
    model = language_model(setup).to(device)

    def loss(batch: Tensor) -> Tensor:
        if not sharded:
            return model(batch.to(device))
        own = model(batch.chunk(RANKS)[dist.get_rank()].to(device))
        # Every rank gets the whole batch's value, so that all stop together if it is not finite.
        mean = own.detach() / RANKS
        dist.all_reduce(mean)
        return own - own.detach() + mean

    task = tasks.Task(
        model,
        lambda step: loss(batches[step - 1]),
        lambda: torch.stack([loss(batch) for batch in held_out]).mean(),
        "AdamW",
        {"lr": setup.lr, "betas": (0.9, 0.95), "weight_decay": 0.1},
    )
    if sharded:
        optimizer = _optimizer("lattice", task)
        model, optimizer = shardq8.shard(model, optimizer, stage=2, compress=True)
    elif case.state == "control":
        optimizer = _optimizer("fp32", task)
        optimizer.register_step_post_hook(round_without_blocks)
    else:
        optimizer = _optimizer(case.state, task)
    # With a seed of 0, `train` asks for each batch by the number of its step.
    return tasks.train(task._replace(model=model), optimizer, setup.steps, 0, 1)[setup.steps]


def final_loss(tokens: Path, case: Case) -> float:
    if case.state != "compress":
        return _train(tokens, case)
    transport = "gloo" if case.setup.device == "cpu" else "nccl"
    return ranks.run(_train, RANKS, tokens, case, transport=transport, timeout=_A_WEEK)[0]


def _check(setup: Setup, states: list[str]) -> None:
    device = torch.zeros((), device=setup.device).device
    if setup.width % 32:
        raise ValueError(f"--width must be a multiple of 32, not {setup.width}")
    if not 0 < setup.lr < float("inf"):
        raise ValueError(f"--lr must be positive and finite, not {setup.lr}")
    if "compress" in states:
        if setup.batch % RANKS:
            raise ValueError(f"compress splits --batch over {RANKS} ranks, so it cannot be odd")
        if device.type != "cpu" and torch.cuda.device_count() < RANKS:
            raise ValueError(f"compress needs {RANKS} CUDA GPUs. Leave it out of --states.")


def _summary(setup: Setup, windows: corpus.Windows) -> str:
    with torch.device("meta"):
        sizes = [param.numel() for param in language_model(setup).parameters()]
    return (
        f"{sum(sizes):,} parameters, of which {max(sizes):,} are in the largest tensor.\n"
        f"Each run trains on {setup.steps * setup.batch * setup.length:,} of "
        f"{len(windows.train) * setup.length:,} tokens, and is measured on "
        f"{_held_out_batches(windows, setup)[..., 1:].numel():,} from other files."
    )


def _table(losses: dict[str, Tensor]) -> str:
    rows = [["state", "mean", "lowest", "highest", "minus fp32", "seed by seed"]]
    for state, final in losses.items():
        gaps = final - losses["fp32"]
        error = f" ± {gaps.std() / len(gaps) ** 0.5:.4f}" if len(gaps) > 1 else ""
        paired = [f"{gaps.mean():+.4f}{error}", " ".join(f"{gap:+.4f}" for gap in gaps)]
        row = [state, *(f"{x:.4f}" for x in (final.mean(), final.min(), final.max()))]
        rows.append(row + (["", ""] if state == "fp32" else paired))
    return format_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", nargs="+", choices=STATES, default=STATES)
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file or a folder, in place of Python's standard library"
    )
    for name, default in Setup()._asdict().items():
        kind = positive if isinstance(default, int) else type(default)
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=kind, default=default, help=f"{_HELP[name]} ({default})")
    sweep.add_flags(parser)
    args = parser.parse_args()
    setup = Setup(*(getattr(args, name) for name in Setup._fields))
    states = list(dict.fromkeys(["fp32", *args.states]))
    try:
        _check(setup, states)
        windows = corpus.windows(args.text, setup.vocabulary, setup.length)
        corpus.batches(windows.train, setup.steps, setup.batch, seed=0)
        print(_summary(setup, windows), flush=True)
    except (AssertionError, OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))

    crc32 = zlib.crc32(windows.held_out.numpy(), zlib.crc32(windows.train.numpy()))
    cases = [Case(state, seed, setup, crc32) for seed in range(args.seeds) for state in states]
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.pt")  # so that the text is tokenized once for all runs
        torch.save(tuple(windows), tokens)
        found = sweep.run(functools.partial(final_loss, tokens), cases, args)
    by_state = torch.tensor(found, dtype=torch.float64).view(args.seeds, -1).T
    print("Final held-out loss. The difference is taken seed by seed, with its standard error.")
    print(_table(dict(zip(states, by_state, strict=True))))


if __name__ == "__main__":
    main()
