"""Steps one tensor of more than 2^31 elements, and holds it to torch.optim around that index.

python -m benchmarks.huge_tensor [--device cuda]

It needs about 13 GiB: bf16 weights and gradients, and 8-bit state.
"""

import argparse
import time

import torch

import shardq8
from shardq8._text import format_bytes

SIZE = 2**31 + 2**20 + 77
WINDOW = 4096
STARTS = (0, 2**30, 2**31 - WINDOW // 2, SIZE - WINDOW)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    weight = torch.zeros(SIZE, dtype=torch.bfloat16, device=device)
    weight.grad = torch.zeros_like(weight)
    watched = torch.cat([torch.arange(start, start + WINDOW, device=device) for start in STARTS])
    exact = torch.zeros(len(watched), dtype=torch.float64, device=device)
    ours, theirs = shardq8.AdamW8bit([weight]), torch.optim.AdamW([exact])

    for step in range(1, 4):
        weight.grad[watched] = torch.randn(len(watched), dtype=weight.dtype, device=device)
        exact.grad = weight.grad[watched].double()
        theirs.step()
        began = time.perf_counter()
        ours.step()
        error = float((weight[watched] - exact).norm() / exact.norm())
        print(f"step {step}: {time.perf_counter() - began:.1f} s, {error:.2%} from float64")

    moved = sum(int(part.count_nonzero()) for part in weight.split(1 << 26))
    strays = moved - int(weight[watched].count_nonzero())
    state = shardq8.state_size(ours).bytes
    print(f"{SIZE:,} weights, {format_bytes(state)} of state, {strays} moved without a gradient")
    if strays or not error < 0.02:
        raise SystemExit("The step is wrong.")


if __name__ == "__main__":
    main()
