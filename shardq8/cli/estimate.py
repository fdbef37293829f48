"""Computes the memory that each setting takes for one model, and chooses a setting."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardq8.parallel.buckets import bytes_on_gpu

HEADROOM = 0.1
"""A setting must leave this fraction of the card, and of the host, for everything else."""
MOST_RANKS = 1 << 16
STATE_BYTES = {"lattice": 2 + 4 / 128, "lattice4": 1 + 4 / 32}
"""These are the bytes of state for each parameter, by codec."""
SCALE_BYTES = {"lattice": 4 / 128, "lattice4": 4 / 32}
"""These bytes of state for each parameter stay on the card under `offload=True`."""

# A rank's peak under AdamW, without activations, which benchmarks/memory.py checks. It is in
# bytes per parameter, from a weight's bytes w, our state's bytes s and the number of ranks n.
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


class Blocks(NamedTuple):
    """Describes a model's blocks. The defaults are a guess, for when no file is given."""

    number: int = 32
    largest: float = 1 / 32
    """This is the fraction of the weights' bytes that is in the largest block."""
    outside: float = 0
    """This is the fraction that is in no block, such as embeddings."""

    @property
    def gathered(self) -> float:
        """Returns the bytes that stage 3 holds whole, as a fraction of those of the weights.

        They are the weights and gradients of two blocks, and of all that is in no block.
        """
        return 4 * self.largest + 2 * self.outside


class Job(NamedTuple):
    """Describes a user's training job: the model, and the cards that it is to run on."""

    parameters: int
    weight_bytes: int
    largest_bytes: int
    """The largest parameter's gradient is whole for a time. This is its size, or 0 if unknown."""
    ranks: int
    card: int
    needs_loss_scaling: bool = False
    autocast: bool = False
    """Autocast makes a 16-bit copy of fp32 weights, which autograd keeps for backward."""
    clips: bool = False
    """It is true if the job clips gradients by their global norm."""
    host: int | None = None
    """This is the memory of one machine, if it is known."""
    ranks_per_host: int = 8
    blocks: Blocks = Blocks()
    master_weights: bool = False
    accumulates: bool = False
    """It is true if a step adds up the gradients of several batches."""

    @property
    def correction_bytes(self) -> int:
        """Counts the bytes by which `master_weights` extends the 16-bit weights to 32."""
        return (4 * self.parameters - self.weight_bytes) * self.master_weights

    @property
    def bucket_bytes(self) -> int:
        return bytes_on_gpu(self.weight_bytes, self.card)


class Setting(NamedTuple):
    method: str
    """This says how the job is sharded, as a key of `FORMULAS`."""
    codec: str = "lattice"
    offload: bool | str = False

    @property
    def is_lossier(self) -> bool:
        return self.codec != "lattice"

    @property
    def name(self) -> str:
        offload = ", offload" * bool(self.offload) + " all" * (self.offload == "all")
        return self.method + f", {self.codec}" * self.is_lossier + offload

    def options(self, job: Job) -> dict[str, Any] | None:
        """Returns the keywords of `shard` and of the strategies, or None for DDP."""
        if self.method not in _OPTIONS:
            return None
        codec = {"codec": self.codec} if self.is_lossier else {}
        offload = {"offload": self.offload} if self.offload else {}
        masters = {"master_weights": True} if job.correction_bytes else {}
        return _OPTIONS[self.method] | codec | offload | masters

    @property
    def steps_in_backward(self) -> bool:
        return "step_in_backward" in _OPTIONS.get(self.method, ())

    def _shards_weights(self, job: Job) -> bool:
        return self.method == "stage 3" and (job.ranks > 1 or self.offload == "all")

    def _fp32_sum_bytes(self, job: Job) -> int:
        """Counts, for all ranks, what accumulating 16-bit gradients in fp32 adds."""
        shards_gradients = self.method.startswith("stage 2") or self._shards_weights(job)
        return job.correction_bytes * (job.accumulates and shards_gradients)

    def device_bytes(self, job: Job) -> int:
        # Gradients that accumulate must be kept, also by a job that steps in backward.
        method = "stage 2" if self.steps_in_backward and job.accumulates else self.method
        state = (SCALE_BYTES if self.offload else STATE_BYTES)[self.codec]
        each = FORMULAS[method](job.weight_bytes / job.parameters, state, job.ranks)
        corrections = job.correction_bytes * (self.method in _OPTIONS and not self.offload)
        kept = each * job.parameters + (corrections + self._fp32_sum_bytes(job)) / job.ranks
        in_flight = buckets_in_flight(self.method, job.ranks) * job.bucket_bytes
        copies = 2 * job.parameters
        if self._shards_weights(job):
            in_flight += round(job.blocks.gathered * job.weight_bytes)
            # Blocks are gathered in 16 bits. Autocast copies only what is in no block.
            copies = max(job.largest_bytes, round(job.blocks.outside * job.weight_bytes)) // 2
        in_flight += copies * job.autocast
        return round(kept) * (self.offload != "all") + in_flight + job.largest_bytes

    def host_bytes(self, job: Job) -> int:
        """Counts the bytes that one rank keeps on the host."""
        state = STATE_BYTES[self.codec] * job.parameters + job.correction_bytes
        if self.offload == "all":
            return round((2 * job.weight_bytes + self._fp32_sum_bytes(job) + state) / job.ranks)
        return round(
            (state - SCALE_BYTES[self.codec] * job.parameters) / job.ranks * bool(self.offload)
        )

    def machine_bytes(self, job: Job) -> int:
        return self.host_bytes(job) * min(job.ranks, job.ranks_per_host)

    def suits(self, job: Job) -> bool:
        needs_all_gradients = job.needs_loss_scaling or job.clips
        return not (needs_all_gradients and self.steps_in_backward)

    def fits_the_host(self, job: Job) -> bool:
        return job.host is None or self.machine_bytes(job) <= (1 - HEADROOM) * job.host

    def fits(self, job: Job) -> bool:
        return self.device_bytes(job) <= (1 - HEADROOM) * job.card and self.fits_the_host(job)


_OPTIONS: dict[str, dict[str, Any]] = {
    "stage 1": {},
    "stage 2": {"stage": 2},
    "stage 2, in backward": {"stage": 2, "step_in_backward": True},
    "stage 3": {"stage": 3},
}
DDP, STAGE_3 = Setting("DDP"), Setting("stage 3")
# By preference: those with the same bits, of which offload is the slowest, and then the lossier.
OURS = (
    Setting("stage 1"),
    Setting("stage 2"),
    Setting("stage 2, in backward"),
    STAGE_3,
    Setting("stage 2", offload=True),
    Setting("stage 2, in backward", offload=True),
    Setting("stage 3", offload=True),
    Setting("stage 3", offload="all"),
    Setting("stage 2", "lattice4"),
    Setting("stage 2, in backward", "lattice4"),
    Setting("stage 3", "lattice4"),
    Setting("stage 3", "lattice4", offload="all"),
)


def first_that_fits(job: Job, settings: Iterable[Setting] = OURS) -> Setting | None:
    return next((each for each in settings if each.suits(job) and each.fits(job)), None)


def fewest_ranks(job: Job, setting: Setting) -> int | None:
    """Returns the fewest ranks, from the job's own number up, on which the setting fits."""
    numbers = range(job.ranks, MOST_RANKS + 1)
    at = bisect.bisect_left(numbers, True, key=lambda n: setting.fits(job._replace(ranks=n)))
    return numbers[at] if at < len(numbers) else None


def smallest_card(job: Job) -> int:
    """Returns the bytes of the smallest card, in whole GiB, on which a setting of ours fits."""
    cards = range(1 << 30, 1 << 80, 1 << 30)
    return cards[
        bisect.bisect_left(cards, True, key=lambda c: bool(first_that_fits(job._replace(card=c))))
    ]
