"""The 8-bit form in which gradients and updates travel, and its specification in torch.

A packet holds 256 int8 codes, and then a bfloat16 scale for each 32 of them. The code c stands for
scale * c * |c| / 127^2, which is finest near zero, and -128 for any value that is not finite.
Rounding is dithered, so that on average it is exact.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.codecs.rounding import bits, from_bits
from shardq8.kernels.interface import BackendError, Convert, Converter

VALUES, BLOCK = 256, 32
BYTES = VALUES + 2 * VALUES // BLOCK
MOST_ROWS = 80
"""One launch takes so many segments. They are its arguments, of which every card takes 4 KiB."""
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


class Segment(NamedTuple):
    """A row of the kernel's table: consecutive elements of a contiguous tensor."""

    values: Tensor | None
    """None encodes as zeros."""
    start: int
    count: int  # type: ignore[assignment]
    place: int
    """How many values the packets hold before these. It is a multiple of 256."""
    step: Tensor | None = None
    origin: int = 0
    """The dither follows `step`, and an element's index counted from here."""


class Call(NamedTuple):
    which: Pass
    segments: Sequence[Segment]
    packets: Tensor
    phase: int = 0
    sources: int = 1
    """So many ranks have sent packets, which lie one rank's after another's."""
    before: Tensor | None = None
    """It holds each value from before the change, at the value's place in the packets."""

    def launches(self, chunk: int) -> Iterator[tuple[int, list[int]]]:
        """Yields the number of chunks, and the struct of csrc/packets.h, for each launch."""
        segments = [segment for segment in self.segments if segment.count]
        stride = len(self.packets) // BYTES // self.sources
        shared = self.which, self.packets.data_ptr(), _address(self.before), self.phase
        for first, stop in _rowmajor.spans(0, len(segments), MOST_ROWS):
            words, chunks = [*shared, self.sources, stride, stop - first], 0
            for values, start, count, place, step, origin in segments[first:stop]:
                address = 0 if values is None else values.data_ptr() + start * values.itemsize
                words += address, count, place // VALUES, _address(step), origin + start, chunks
                chunks -= -count // chunk
            yield chunks, words + [0] * 6 * (MOST_ROWS - (stop - first))


def empty(values: int, device: torch.device) -> Tensor:
    return torch.empty(values // VALUES * BYTES, dtype=torch.uint8, device=device)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@torch.no_grad()
def _reference(call: Call) -> None:
    by_source = call.packets.view(call.sources, -1, BYTES)
    for segment in call.segments:
        for begin, end in _rowmajor.spans(0, segment.count, _CHUNK):
            place = segment.place + begin
            held = by_source[:, place // VALUES : -(-(segment.place + end) // VALUES)]
            if segment.values is None:
                values = torch.zeros(end - begin, device=held.device)
            else:
                values = segment.values.data.view(-1)[segment.start + begin : segment.start + end]
            if call.which >= Pass.MEAN:
                total = sum(_decoded(each, 1 / call.sources) for each in held)[: end - begin]  # type: ignore[index]
                values.copy_(values.float() + total if call.which is Pass.ADD else total)
                continue
            exact = values.float()
            if call.before is not None:
                before = call.before[place : place + end - begin]
                exact = (exact - before).where(values != before, 0.0)  # an infinity may stay one
                values.copy_(before)
            index = torch.arange(begin, end, device=held.device) + (segment.origin + segment.start)
            step = 0 if segment.step is None else segment.step & 0xFFFFFFFF
            noise = (index & 0xFFFFFFFF) * 0x510E527F - step * 0x5AB00AC5 + call.phase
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


class Coder(Converter):
    name, is_chunked, reference = "packets", True, staticmethod(_reference)

    def defines(self, chunk: int) -> list[str]:
        return [*super().defines(chunk), f"-DSQ_ROWS={MOST_ROWS}", f"-DSQ_CHUNK={chunk}"]

    def check(self, convert: Convert, device: torch.device) -> None:
        """Runs every pass. A GPU's approximate division may move a code by one."""
        actual, expected = self._results(convert, device), self._results(_reference, "cpu")
        if not (actual - expected).norm() <= 2e-3 * expected.norm():
            raise BackendError("the compression kernel failed its self-check")

    def _results(self, convert: Convert, device: torch.device | str) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        sample = torch.randn(2, 1024, generator=generator, dtype=torch.float32, device="cpu")
        before, values = sample.to(device, self.dtype)
        sent, step = empty(2048, values.device), torch.full((), 3, device=device)
        first = [Segment(values, 1, 1000, 0, step)]
        convert(Call(Pass.ENCODE, [Segment(values, 0, 1000, 1024, step)], sent, 5))
        convert(Call(Pass.ENCODE_CHANGE, first, sent, 7, before=before))
        convert(Call(Pass.ADD, first, sent))
        convert(Call(Pass.MEAN, [Segment(before, 0, 1000, 0)], sent, sources=2))
        return torch.cat([before, values]).cpu().float()
