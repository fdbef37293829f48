"""The 8-bit form in which gradients and updates travel, and its specification in torch.

A packet holds 256 int8 codes, and then a bfloat16 scale for each 32 of them. The code c stands for
scale * c * |c| / 127^2, which is finest near zero, and -128 for any value that is not finite.
Rounding is dithered, so that on average it is exact.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.codecs.rounding import bits, from_bits
from shardq8.kernels.interface import NATIVE_DTYPES, BackendError

VALUES, BLOCK = 256, 32
BYTES = VALUES + 2 * VALUES // BLOCK
MOST_ROWS = 80
"""In one call. On a GPU they travel as the kernel's arguments, of which every card takes 4 KiB."""
_TOP, _NOT_FINITE = 127.0**2, -128
_LEAST_SCALE, _LARGEST_SCALE = 0x0880, 0x7F7F  # 2^-110, and the largest finite bfloat16
_CHUNK = 1 << 18  # bounds the reference's temporaries


class Pass(enum.IntEnum):
    ENCODE = 0
    ENCODE_CHANGE = 1
    """Encodes the values less `before`, and then sets them to `before`."""
    MEAN = 2
    """Sets the values to the mean of what the sources sent, summed in fp32."""
    ADD = 3
    """Adds what the packets hold to the values."""


class Run(NamedTuple):
    """Consecutive elements of a contiguous tensor."""

    values: Tensor | None
    """None encodes as zeros."""
    start: int
    count: int  # type: ignore[assignment]
    place: int
    """How many values the packets hold before these. It is a multiple of 256."""
    step: Tensor | None = None
    origin: int = 0
    """The dither follows `step`, and an element's index counted from here."""


class Task(NamedTuple):
    which: Pass
    runs: Sequence[Run]
    packets: Tensor
    phase: int = 0
    sources: int = 1
    """The packets of each lie end to end."""
    before: Tensor | None = None
    """Laid out as the packets' values are."""

    def calls(self, chunk: int) -> Iterator[tuple[int, list[int]]]:
        """The number of chunks and the words of each Task in csrc/packets.h."""
        runs = [run for run in self.runs if run.count]
        stride = len(self.packets) // BYTES // self.sources
        shared = self.which, self.packets.data_ptr(), _address(self.before), self.phase
        for first, stop in _rowmajor.spans(0, len(runs), MOST_ROWS):
            words, chunks = [*shared, self.sources, stride, stop - first], 0
            for values, start, count, place, step, origin in runs[first:stop]:
                address = 0 if values is None else values.data_ptr() + start * values.itemsize
                words += address, count, place // VALUES, _address(step), origin + start, chunks
                chunks -= -count // chunk
            yield chunks, words + [0] * 6 * (MOST_ROWS - (stop - first))


Coder = Callable[[Task], None]


def defines(dtype: torch.dtype, chunk: int) -> list[str]:
    sizes = f"-DSQ_ROWS={MOST_ROWS}", f"-DSQ_CHUNK={chunk}"
    return [f"-DSQ_VALUE={NATIVE_DTYPES[dtype]}", "-DSQ_STOCHASTIC=0", *sizes]


def empty(values: int, device: torch.device) -> Tensor:
    return torch.empty(values // VALUES * BYTES, dtype=torch.uint8, device=device)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@torch.no_grad()
def reference(task: Task) -> None:
    by_source = task.packets.view(task.sources, -1, BYTES)
    for run in task.runs:
        for begin, end in _rowmajor.spans(0, run.count, _CHUNK):
            place = run.place + begin
            held = by_source[:, place // VALUES : -(-(run.place + end) // VALUES)]
            if run.values is None:
                values = torch.zeros(end - begin, device=held.device)
            else:
                values = run.values.data.view(-1)[run.start + begin : run.start + end]
            if task.which >= Pass.MEAN:
                total = sum(_decoded(each, 1 / task.sources) for each in held)[: end - begin]  # type: ignore[index]
                values.copy_(values.float() + total if task.which is Pass.ADD else total)
                continue
            exact = values.float()
            if task.before is not None:
                before = task.before[place : place + end - begin]
                exact = (exact - before).where(values != before, 0.0)  # an infinity may stay one
                values.copy_(before)
            index = torch.arange(begin, end, device=held.device) + (run.origin + run.start)
            step = 0 if run.step is None else run.step & 0xFFFFFFFF
            noise = (index & 0xFFFFFFFF) * 0x510E527F - step * 0x5AB00AC5 + task.phase
            held[0] = _encoded(exact, noise & 0xFFFFFFFF)


def _encoded(values: Tensor, noise: Tensor) -> Tensor:
    def blocks(flat: Tensor) -> Tensor:
        return torch.nn.functional.pad(flat, (0, -len(flat) % VALUES)).view(-1, BLOCK)

    values, dither = blocks(values), blocks(noise >> 8).float() * 2.0**-24
    magnitudes = values.abs().where(values.isfinite() & (values.abs() >= 2.0**-126), 0.0)
    scales = (bits(magnitudes).amax(1, keepdim=True) + 0xFFFF) >> 16  # rounded up
    scales = scales.clamp(_LEAST_SCALE, _LARGEST_SCALE)
    scale = from_bits(scales << 16)
    squares = (magnitudes * (torch.full_like(scale, _TOP) / scale)).clamp(max=_TOP)
    below = squares.sqrt().floor()
    codes = below + (squares - below * below > dither * (2 * below + 1))
    codes = codes.copysign(values).where(values.isfinite(), _NOT_FINITE)
    parts = codes.to(torch.int8).view(-1, VALUES), scales.short().view(-1, VALUES // BLOCK)
    return torch.cat([part.view(torch.uint8) for part in parts], dim=1)


def _decoded(packets: Tensor, factor: float) -> Tensor:
    codes = packets[:, :VALUES].view(torch.int8).reshape(-1, BLOCK).float()
    scales = packets[:, VALUES:].view(torch.bfloat16).reshape(-1, 1).float()
    values = codes * codes.abs() * (scales * (factor / _TOP))
    return values.where(codes != _NOT_FINITE, torch.nan).view(-1)


def check(coder: Coder, dtype: torch.dtype, device: torch.device) -> None:
    """Takes a change through every pass. A GPU's approximate division may move a code by one."""
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(2, 1024, generator=generator, dtype=torch.float32, device="cpu")

    def results(run: Coder, where: torch.device) -> Tensor:
        before, values = sample.to(where, dtype, copy=True)
        sent, step = empty(2048, where), torch.full((), 3, device=where)
        first = [Run(values, 1, 1000, 0, step)]
        run(Task(Pass.ENCODE, [Run(values, 0, 1000, 1024, step)], sent, 5))
        run(Task(Pass.ENCODE_CHANGE, first, sent, 7, before=before))
        run(Task(Pass.ADD, first, sent))
        run(Task(Pass.MEAN, [Run(before, 0, 1000, 0)], sent, sources=2))
        return torch.cat([before, values]).cpu().float()

    actual, expected = results(coder, device), results(reference, sample.device)
    if not (actual - expected).norm() <= 2e-3 * expected.norm():
        raise BackendError("the compression kernel failed its self-check")
