"""A rank's peak memory under AdamW, without activations. benchmarks/memory.py checks these."""

from collections.abc import Callable

STATE_BYTES = {"lattice": 2 + 4 / 128, "lattice4": 1 + 4 / 32}
"""The bytes of state for each parameter, by codec."""

# Bytes per parameter, of a weight's bytes w, our state's bytes s, and the number of ranks n.
FORMULAS: dict[str, Callable[[float, float, int], float]] = {
    # torch keeps both moments in the weights' dtype.
    "DDP": lambda w, s, n: 4 * w,
    # It sets each gradient to None, but DDP keeps the buckets that held them.
    "DDP, in backward": lambda w, s, n: 4 * w,
    "stage 1": lambda w, s, n: 2 * w + s / n,
    "stage 2": lambda w, s, n: w + (w + s) / n,
    "stage 2, in backward": lambda w, s, n: w + s / n,
    "stage 3": lambda w, s, n: (2 * w + s) / n,
    "FSDP2": lambda w, s, n: (2 * w + s) / n,
    # DeepSpeed's temporary copies were fitted to measurements on 1 and 2 ranks.
    "ZeRO-1": lambda w, s, n: max(2 * w + (4 + s) / n, w + (12 + s) / n),
    "ZeRO-2": lambda w, s, n: w + (12 + s) / n,
    "ZeRO-3": lambda w, s, n: ((12 if w == 4 else 14) + s) / n,
}


def buckets_in_flight(method: str, ranks: int) -> int:
    """Counts the buckets that a GPU holds beyond the formula. Stage 1 needs them to gather."""
    if method == "stage 1":
        return 2 if ranks > 1 else 0
    return 4 if method.startswith("stage 2") else 0
