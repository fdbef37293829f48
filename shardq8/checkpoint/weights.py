"""Loads a model's weights. At stage 3 each rank takes only its own rows of them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardq8._compat import module_private
from shardq8.checkpoint import tree
from shardq8.checkpoint.format import safetensors
from shardq8.checkpoint.format.sharded_read import StoredTensor, is_stored
from shardq8.errors import CheckpointError
from shardq8.optim.placement import dtensor
from shardq8.optim.state import saved as saved_state
from shardq8.optim.state_dict import matching


class _Rows(NamedTuple):
    values: Tensor


class WeightsLoad:
    """Takes one model through a load, whose steps are these methods in order."""

    def __init__(self, module: nn.Module, weights: object, strict: bool) -> None:
        if not isinstance(weights, Mapping):
            raise CheckpointError("it holds no model's state dict")
        if any(param.is_meta for param in module.parameters()):  # torch would only warn
            raise CheckpointError(
                "it cannot be loaded into a model on the meta device. First build the model on the "
                "CPU, give it memory with to_empty(), or shard it at stage 3"
            )
        self.module, self._strict, self._live = module, strict, module.state_dict()
        self._weights = matching.renamed_weights(weights, self._live)
        for name, saved in self._weights.items():
            is_sharded = dtensor.is_stage_3(self._live.get(name))
            if is_sharded and isinstance(saved, Tensor) and not _is_ordinary(saved):
                raise CheckpointError(
                    f"its weight {name!r} is not an ordinary dense tensor, so it cannot be divided "
                    "among the ranks. Save it as one, as with to_dense()"
                )

    def needs(self) -> Iterator[tuple[StoredTensor, slice]]:
        """Yields the elements that `read` will ask of each tensor of a sharded checkpoint."""
        for path, saved in tree.find(self._weights, is_stored).items():
            yield saved, self._own_elements(path, saved) or slice(0, saved.numel())

    def _own_elements(self, path: tree.Path, saved: Tensor | StoredTensor) -> slice | None:
        live: Any = self._live.get(path[0]) if len(path) == 1 else None
        if not dtensor.is_stage_3(live) or live.shape != saved.shape:
            return None
        count = dtensor.local(live).numel()
        start = dtensor.box(live).origin(live.shape) if count else 0
        return slice(start, start + count)

    def read(self) -> None:
        def taken(path: tree.Path, saved: Tensor | StoredTensor) -> Any:
            if elements := self._own_elements(path, saved):
                return _Rows(saved_state.read(saved, elements))
            return saved if isinstance(saved, Tensor) else saved.whole()

        self._weights = tree.replace(
            self._weights, lambda node: isinstance(node, Tensor | StoredTensor), taken
        )

    def is_sure(self) -> bool:
        """Says whether `commit` must succeed. If not, the model's own hooks may yet make it."""
        live, weights = self._live, self._weights
        fits = live.keys() == weights.keys() and all(_takes(live[n], weights[n]) for n in live)
        return fits and not _has_own_loading_code(self.module)

    @torch.no_grad()
    def commit(self) -> None:
        def put_in(path: tree.Path, rows: _Rows) -> Tensor:
            shard = dtensor.local(self._live[path[0]])
            shard.copy_(rows.values.view(shard.shape))
            return self._live[path[0]]  # which torch copies onto itself

        weights = tree.replace(self._weights, lambda node: isinstance(node, _Rows), put_in)
        try:
            self.module.load_state_dict(weights, strict=self._strict)
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise CheckpointError(f"its weights do not fit this model. {cause}") from None


def _takes(ours: object, saved: object) -> bool:
    if isinstance(saved, _Rows):
        return _is_ordinary(saved.values)
    return (
        isinstance(ours, Tensor)
        and isinstance(saved, Tensor)
        and _is_ordinary(ours)
        and _is_ordinary(saved)
        and is_writable(ours)
        and ours.shape == saved.shape
    )


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and (tensor.dtype in safetensors.DTYPE_NAMES or tensor.dtype == torch.complex128)
    )


def _has_own_loading_code(model: nn.Module) -> bool:
    """Looks for code other than torch's, which may refuse weights after some were copied."""
    return any(
        not str(getattr(code, "__module__", "")).startswith(("torch.", "shardq8."))
        for module in model.modules()
        for code in module_private.loading_code(module)
    )


def is_writable(tensor: Tensor) -> bool:
    """Says whether torch will copy into it: not if it is expanded, or an inference tensor."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if tensor.layout != torch.strided or not tensor.numel():
        return True
    return all(step or size == 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
