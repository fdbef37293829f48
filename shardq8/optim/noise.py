"""Gives a 16-bit parameter new rounding noise each time that its state starts afresh.

Noise follows the step count. A new optimizer every few steps would meet the same noise again and
again, which moves some weights every time and others never. So a parameter counts its fresh starts,
and the state keeps that number, by which a resumed run has the same noise.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import torch_private

KEY = "rounding_restarts"
"""In the state, where it is absent until the first restart."""
# On the parameter itself, since torch's swap_tensors refuses one that has a weak reference.
_ATTRIBUTE = "_shardq8_" + KEY


def for_fresh_state(param: Tensor) -> dict[str, Tensor]:
    """Gives what to add to it. torch's `get_state_dict` would look for that in every checkpoint."""
    if not hasattr(param, _ATTRIBUTE) or torch_private.called_by_dcp():
        return {}
    return {KEY: torch.tensor(getattr(param, _ATTRIBUTE) + 1, device="cpu")}


def note(param: Tensor, state: Mapping[str, Any]) -> None:
    """Records the state that the parameter has from now on."""
    if param.element_size() == 2:
        setattr(param, _ATTRIBUTE, _restarts(state))


def seed(position: int, state: Mapping[str, Any]) -> int:
    return position + (_restarts(state) % 2**31 << 32)


def _restarts(state: Mapping[str, Any]) -> int:
    return int(state.get(KEY, 0))
