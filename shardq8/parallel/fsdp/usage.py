"""Finds the parameters that no rank used in a backward pass, which must keep `grad=None`."""

from collections.abc import Sequence

import torch

from shardq8.parallel.fsdp.rows import RowSplit


class Usage:
    """A rank that used every parameter knows the answer, and never waits for it.

    Once every rank has left some out, all of them would wait for the device in every step. They
    then compare on the host instead, for as long as any rank leaves any out.
    """

    def __init__(self, split: RowSplit) -> None:
        self._world, self._device = split.world, split.device
        self._compares_on_the_host = False

    def on_any_rank(self, here: Sequence[bool]) -> Sequence[bool]:
        """Call it on every rank."""
        if self._compares_on_the_host:
            notes = set(self._world.meet("backward()", "".join("01"[each] for each in here)))
            self._compares_on_the_host = any("0" in note for note in notes)
            return ["1" in digits for digits in zip(*notes, strict=True)]
        if all(here):
            self._world.all_reduce(torch.ones(len(here) + 1, device=self._device))
            return here
        counts = torch.tensor([*here, False], dtype=torch.float32, device=self._device)
        self._world.all_reduce(counts)
        *anywhere, has_complete_rank = (count > 0 for count in counts.tolist())
        self._compares_on_the_host = not has_complete_rank
        return anywhere
