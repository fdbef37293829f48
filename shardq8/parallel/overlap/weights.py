"""A parameter whose new values are on their way. On a GPU it has no memory until it is awaited."""

import functools

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.parallel.overlap.arrivals import Arrival

_UNSEEN = (
    "With overlap_step=True this weight's new values are still on their way, and shardq8 cannot "
    "make this use wait for them. Pass `p.detach()` or `module.weight` instead of a parameter `p` "
    "from parameters(), or leave overlap_step out."
)


class AwaitedWeight:
    def __init__(self, param: Tensor, arrival: Arrival) -> None:
        self.param, self.arrival = param, arrival
        self._values: Tensor | None = None
        if param.is_cuda and param.numel():
            self._values = param.data
            param.data = _without_memory(param.shape, param.stride(), param.dtype, param.device)

    def wait(self) -> None:
        self.arrival.wait()
        self._give_back()

    def finish(self) -> None:
        self.arrival.finish()
        self._give_back()

    def _give_back(self) -> None:
        if (values := self._values) is not None:
            with torch_private.without_overrides():
                self.param.data = values
            self._values = None


@functools.cache
def _without_memory(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A use that passes every guard by then raises, where it would have read old weights."""
    with torch.inference_mode(False):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    torch_private.forbid_access(tensor, _UNSEEN)
    return tensor
