"""Loads a model's weights. At stage 3 each rank takes only its own rows of them.

The weights go through the model's own `load_state_dict`, so that its hooks run and torch checks the
names. A hook of ours comes last in each module, and takes over the copying.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from shardq8._compat import module_private
from shardq8._on_disk import Copy, OnDisk, copy_all
from shardq8.checkpoint import tree
from shardq8.checkpoint.format import safetensors
from shardq8.checkpoint.format.sharded_read import is_stored
from shardq8.errors import CheckpointError
from shardq8.optim.placement import dtensor
from shardq8.optim.state_dict import matching
from shardq8.parallel import unread
from shardq8.parallel.unread import Unread, UnreadParameter


class WeightsLoad:
    """Takes one model through a load, whose steps are the public methods in order."""

    def __init__(self, module: nn.Module, weights: object, strict: bool) -> None:
        if not isinstance(weights, Mapping):
            raise CheckpointError("it holds no model's state dict")
        self.module, self._strict = module, strict
        self._live = self._live_weights()
        self._weights = self._renamed(weights)
        for name, saved in self._weights.items():
            is_sharded = dtensor.is_stage_3(self._live.get(name))
            if is_sharded and isinstance(saved, Tensor) and not _is_ordinary(saved):
                raise CheckpointError(
                    f"its weight {name!r} is not an ordinary dense tensor, so it cannot be divided "
                    "among the ranks. Save it as one, as with to_dense()"
                )
        self.can_be_tried = (
            all(map(_can_take, self._live.values()))
            and all(is_stored(each) or _is_ordinary(each) for each in self._weights.values())
            and not any(map(has_own_loading_code, module.modules()))
        )
        """If so, `read` finds whatever does not fit. Otherwise `commit` may fail halfway."""
        self._copies: dict[int, Copy] = {}
        self._withheld: set[str] = set()
        """These name the weights that we copy and hide from torch, which so finds them missing."""
        self._has_other_shapes = False

    def _live_weights(self) -> Mapping[str, Any]:
        if any(param.is_meta for param in self.module.parameters()):  # torch would only warn
            raise CheckpointError(
                "it cannot be loaded into a model on the meta device. First build the model on the "
                "CPU, or shard it at stage 3"
            )
        return self.module.state_dict()

    def _renamed(self, weights: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return matching.renamed_weights(weights, self._live)

    def needs(self) -> Iterator[tuple[OnDisk, slice]]:
        """Yields the elements that `read` will ask of each tensor that is still on disk."""
        for path, saved in tree.find(self._weights, is_stored).items():
            yield saved, own_elements(self._live.get(path[0]) if len(path) == 1 else None, saved)

    def read(self) -> None:
        """Reads what this rank needs, and changes nothing."""
        self._weights = tree.replace(self._weights, is_stored, self._as_tensor)
        if self.can_be_tried:
            self._route()

    def _as_tensor(self, path: tree.Path, saved: OnDisk) -> Tensor:
        live = self._live.get(path[0]) if len(path) == 1 else None
        if not dtensor.is_stage_3(live):
            return saved.whole()
        return Unread.of(_PartlyRead(saved, own_elements(live, saved)), saved.dtype)

    def commit(self) -> None:
        if not self.can_be_tried:
            self._route()
        self._copy()

    def _route(self) -> None:
        self._load_state_dict(self._strict)

    def _load_state_dict(self, strict: bool) -> Any:
        with contextlib.ExitStack() as hooks:
            for module in filter(module_private.saved_tensors, self.module.modules()):
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_load_state_dict_pre_hook(self._take_own))
            if self.can_be_tried and not isinstance(self.module, torch.jit.ScriptModule):
                hooks.enter_context(self.module.register_load_state_dict_post_hook(self._excuse))
            try:
                return self.module.load_state_dict(self._weights, strict=strict)
            except RuntimeError as error:
                cause = " ".join(str(error).split())
                raise CheckpointError(f"its weights do not fit this model. {cause}") from None

    def _take_own(self, module: nn.Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, live in module_private.saved_tensors(module).items():
            saved = weights.get(prefix + name)
            if not (_can_take(live) and _is_ordinary(saved)) or saved is live:
                continue
            if live.shape == saved.shape or (live.shape, saved.shape) == ((), (1,)):  # as in torch
                self._take(module, prefix + name, live, unread.saved_behind(saved) or saved)
                if self.can_be_tried:
                    del weights[prefix + name]
                    self._withheld.add(prefix + name)
                else:
                    weights[prefix + name] = live  # which torch copies onto itself
            else:
                self._has_other_shapes = True
        if not self.can_be_tried:  # the module's own code may go on to use the values
            self._copy()

    def _excuse(self, _: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in self._withheld]

    def _take(self, module: nn.Module, name: str, live: Tensor, saved: Tensor | OnDisk) -> None:
        self._copies[id(live)] = Copy(dtensor.local(live), saved, own_elements(live, saved).start)

    def _copy(self) -> None:
        copies, self._copies = self._copies, {}
        copy_all(copies.values())


class _PartlyRead(OnDisk):
    """Holds this rank's rows of a saved weight. Only a hook can ask for any others."""

    def __init__(self, saved: OnDisk, elements: slice) -> None:
        self.dtype, self.shape, self._saved = saved.dtype, saved.shape, saved
        self._first, self._values = elements.start, saved.read(elements.start, elements.stop)

    def read(self, start: int, stop: int) -> Tensor:
        if self._first <= start and stop <= self._first + len(self._values):
            return self._values[start - self._first : stop - self._first]
        return self._saved.read(start, stop)


def own_elements(live: Any, saved: Tensor | OnDisk) -> slice:
    """Returns the elements of a saved weight that this rank holds of the live one."""
    if not dtensor.is_stage_3(live) or live.shape != saved.shape:
        return slice(0, saved.numel())
    rows = getattr(live.device_mesh, dtensor.ROW_SPLIT).own_range(saved.shape)
    row = math.prod(saved.shape[1:])
    return slice(rows.start * row, rows.stop * row)


def _is_dense(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter, Unread, UnreadParameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and (tensor.dtype in safetensors.DTYPE_NAMES or tensor.dtype == torch.complex128)
    )


def _is_ordinary(saved: Any) -> TypeGuard[Tensor]:
    return _is_dense(saved) and not saved.is_meta


def _can_take(live: Any) -> bool:
    if isinstance(live, Unread) or dtensor.is_stage_3(live):
        return True
    return _is_dense(live) and is_writable(live)


def has_own_loading_code(module: nn.Module) -> bool:
    """Says whether loading this one module runs code that may do more than rename weights."""
    homes = (str(getattr(code, "__module__", "")) for code in module_private.loading_code(module))
    return any(
        not home.startswith(("torch.nn.", "torch.distributed.", "torch._dynamo.", "shardq8."))
        for home in homes
    )


def is_writable(tensor: Tensor) -> bool:
    """Says whether torch will copy into it: not if it is expanded, or an inference tensor."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if tensor.layout != torch.strided or not tensor.numel():
        return True
    return all(step or size == 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
