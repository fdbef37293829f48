"""Times a step on a GPU with CUDA events, as a share of the card's own copy bandwidth.

Steps are queued back to back, so the host's time shows only where the GPU has to wait for it.
"""

import argparse
import functools
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardq8
from benchmarks import measure
from benchmarks.flags import positive
from benchmarks.shapes import MODELS, gpt2
from benchmarks.speed import BASELINE, DTYPES
from shardq8._text import format_table
from shardq8.codecs import CODECS

SHAPES = {"gpt-1b": [shape for layer in gpt2(2048, 18) for shape in layer], **MODELS}
CONTENDERS: dict[str, Callable[..., Optimizer]] = {
    BASELINE: functools.partial(torch.optim.AdamW, fused=True),
    **{codec: functools.partial(shardq8.AdamW8bit, codec=codec) for codec in CODECS},
    "LAMB": shardq8.LAMB8bit,
    "offload": functools.partial(shardq8.AdamW8bit, offload=True),
}


def timed(work: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Returns the seconds of one call on the GPU, and those that the host takes to queue it."""
    for _ in range(2):  # the first makes the state, and the second the allocator's last blocks
        work()
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    first.record()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    on_host = time.perf_counter() - start
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1e3 / repeats, on_host / repeats


def bandwidths(size: int, repeats: int) -> tuple[float, float]:
    """Returns the bytes a second that a copy reads and writes on the card, and sends by the bus."""
    source, target = torch.zeros(2, size, dtype=torch.uint8, device="cuda")
    pinned = torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def there_and_back() -> None:
        pinned.copy_(source, non_blocking=True)
        target.copy_(pinned, non_blocking=True)

    on_card, over_bus = timed(lambda: target.copy_(source), repeats), timed(there_and_back, 2)
    return 2 * size / on_card[0], 2 * size / over_bus[0]


def moved_bytes(name: str, weights: int, state: int) -> int:
    """Returns the least that a step reads and writes on the card, or for offload over the bus."""
    if name == "offload":
        return 2 * state
    norms = 2 * weights + state if name == "LAMB" else 0  # a pass before the update reads all
    return 3 * weights + 2 * state + norms


def _rows(args: argparse.Namespace, dtype: str, card: float, bus: float) -> Iterator[list[Any]]:
    params: list[Tensor] = []
    for shape in SHAPES[args.model]:
        params.append(torch.randn(shape, dtype=DTYPES[dtype], device="cuda", requires_grad=True))
        params[-1].grad = torch.randn_like(params[-1])
    weights, seconds = sum(param.nbytes for param in params), {}
    for name, make in CONTENDERS.items():
        optimizer = make(params, lr=1e-5)
        seconds[name], on_host = timed(optimizer.step, args.steps)
        state = 2 * weights if name == BASELINE else shardq8.state_size(optimizer).bytes
        rate = moved_bytes(name, weights, state) / seconds[name]
        share = f"{rate / bus:.0%} of the bus" if name == "offload" else f"{rate / card:.0%}"
        times = f"{1e3 * seconds[name]:.2f}", f"{1e3 * on_host:.2f}"
        ratio = seconds[BASELINE] / seconds[name]
        yield [dtype, name, *times, f"{ratio:.2f}", f"{rate / 1e9:.0f}", share]
        del optimizer
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="gpt-1b")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--steps", type=positive, default=10)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    count = sum(torch.Size(shape).numel() for shape in SHAPES[args.model])
    card, bus = bandwidths(count, args.steps)
    print(f"{measure.machine(torch.device('cuda'))}, {count / 1e6:.0f}M parameters")
    print(f"A copy moves {card / 1e9:.0f} GB/s on the card, and {bus / 1e9:.0f} GB/s over the bus.")
    titles = ["weights", "contender", "ms", "host ms", "speed / fused", "GB/s", "of a copy's"]
    for dtype in args.dtypes:
        print(format_table([titles, *_rows(args, dtype, card, bus)], text_columns=2), flush=True)


if __name__ == "__main__":
    main()
