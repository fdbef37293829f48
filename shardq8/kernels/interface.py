"""The types through which the optimizers call a kernel, and which every back end implements."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from shardq8.codecs import CORRECTION, Codec, Field
from shardq8.rules import Rule

NATIVE_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class BackendError(RuntimeError):
    """A kernel cannot be built or loaded, or fails its self-check."""


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can reach the values through a pointer."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or tensor.is_meta or tensor.is_nested) and tensor.layout == torch.strided


class Variant(NamedTuple):
    """A step's kernel is compiled once for each combination of these."""

    rule: Rule
    codec: Codec
    weight: torch.dtype
    grad: torch.dtype
    stochastic: bool = False
    """Whether 16-bit weights are rounded stochastically."""
    corrected: bool = False
    """Whether 16-bit weights have correction bits, which leave nothing to round."""

    @property
    def rounds_stochastically(self) -> bool:
        return self.stochastic and self.weight != torch.float32 and not self.corrected

    def fields(self) -> list[Field]:
        return [*self.codec.fields(self.rule), *[CORRECTION] * self.corrected]

    def defines(self) -> list[str]:
        return [
            f"-DSQ_RULE={self.rule.native}",
            f"-DSQ_RULE_HEADER={self.rule.header}",
            f"-DSQ_CODEC={self.codec.native}",
            f"-DSQ_WEIGHT={NATIVE_DTYPES[self.weight]}",
            f"-DSQ_GRAD={NATIVE_DTYPES[self.grad]}",
            f"-DSQ_STOCHASTIC={int(self.rounds_stochastically)}",
            f"-DSQ_CORRECTED={int(self.corrected)}",
        ]


class Hyper(NamedTuple):
    """One param group's settings for one step."""

    lr: float | Tensor
    rest: tuple[float, ...]
    maximize: bool = False


class Controls(NamedTuple):
    """These apply to all segments of a call. The tensors must be on the kernel's device."""

    clip: Tensor | None = None
    """The gradients are multiplied by this fp32 number."""
    loss_scale: Tensor | None = None
    """The gradients are divided by this fp32 number."""
    found_inf: Tensor | None = None
    """The step is skipped unless this fp32 number is zero."""
    census: Tensor | None = None
    """Layer-wise rules and `skips_nonfinite` read these sums, which census.py describes."""
    skips_nonfinite: bool = False
    measuring: bool = False
    """The call adds to the census, and takes no step."""


PLAIN = Controls()


class Segment:
    """A row of a kernel's table: consecutive blocks of one parameter, or none, and their state.

    It records the state's addresses, so whoever keeps one must replace it when they change.
    Where `weight` is a DTensor's shard, `offset` is its first index in the whole parameter.
    """

    __slots__ = ("count", "fixed_words", "origin", "parameter", "seed", "start", "state", "weight")

    def __init__(
        self,
        weight: Tensor,
        state: Mapping[str, Tensor],
        variant: Variant,
        start: int,
        stop: int,
        seed: int,
        parameter: int = 0,
        offset: int = 0,
    ) -> None:
        self.weight, self.state = weight, state
        self.start, self.count, self.seed = start, stop - start, seed
        self.origin = offset + start  # rounding noise counts from here
        self.parameter = parameter  # its place in the census
        addresses = [0] * 6
        for index, slot in enumerate(variant.rule.slots):
            for field in variant.codec.slot_fields(slot):
                addresses[2 * index + (field.kind == "scales")] = state[field.name].data_ptr()
        addresses.append(state[CORRECTION.name].data_ptr() if variant.corrected else 0)
        # The end of this segment's row in csrc/table.h.
        words = self.origin, self.count, seed, state["step"].data_ptr(), *addresses, parameter
        self.fixed_words = struct.pack(f"{len(words)}q", *words)


Rows = Sequence[tuple[Segment, Tensor, int]]
"""Each row has a segment, its gradient and the number of its param group.

The gradient is the whole parameter's, or a flat one for the segment alone.
"""

RowsWithHypers = Sequence[tuple[Segment, Tensor, Hyper]]

Update = Callable[[int, int], None]
"""Updates the weights and state of a range of rows in place, or measures them."""

Start = Callable[[Sequence[Tensor], Sequence[Hyper], Controls], Update]
"""Begins a step, given each row's gradient and each group's hyperparameters."""


@dataclass(frozen=True, eq=False)
class Kernel:
    back_end: str
    plan: Callable[[Rows], Start]
    """The plan can start any step in which only the gradients' addresses have changed."""

    def __call__(self, rows: RowsWithHypers, controls: Controls = PLAIN) -> None:
        """Takes a whole step, with a plan that is used once."""
        if rows:
            numbered, grads, hypers = split(rows)
            self.plan(numbered)(grads, hypers, controls)(0, len(rows))


def split(rows: RowsWithHypers) -> tuple[Rows, list[Tensor], list[Hyper]]:
    """Gives every row a param group of its own."""
    numbered = [(segment, grad, number) for number, (segment, grad, _) in enumerate(rows)]
    return numbered, [grad for _, grad, _ in rows], [hyper for *_, hyper in rows]


Convert = Callable[[Any], None]
"""Runs a converter. The argument's `launches` gives the C structs that the kernel takes."""


@dataclass(frozen=True)
class Converter:
    """Describes a kernel that turns values of one dtype into 8-bit codes and back."""

    dtype: torch.dtype
    name: ClassVar[str]
    """The sources are csrc/cpu/NAME.cpp and csrc/cuda/NAME.cu."""
    is_chunked: ClassVar[bool] = False
    """Whether the kernel takes values in chunks of the back end's size, and not one by one."""
    reference: ClassVar[Any]
    """This static method makes a call in plain torch operations."""

    def defines(self, chunk: int) -> list[str]:
        return [f"-DSQ_VALUE={NATIVE_DTYPES[self.dtype]}", "-DSQ_STOCHASTIC=0"]

    def check(self, convert: Convert, device: torch.device) -> None:
        """Raises BackendError if the kernel's results are not the reference's."""
        raise NotImplementedError
