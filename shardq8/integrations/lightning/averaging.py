"""At stage 3, shards the copy of the model in which Lightning's callbacks keep their average."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from shardq8.integrations.lightning import private_stage_3
from shardq8.integrations.lightning.overrides import overridden
from shardq8.optim.placement import dtensor

_CURRENT = "current_model_state"


class Averaging:
    """WeightAveraging saves the average as a checkpoint's weights, and the trained ones beside it.

    It loads both before the model is sharded, so we put that off until afterwards.
    """

    def __init__(self, trainer: Any, stack: ExitStack) -> None:
        self._trainer = trainer
        self._callbacks = private_stage_3.averagers(trainer, "WeightAveraging")
        self._loads: list[tuple[Callable[..., None], Mapping[str, Any]]] = []
        self._trained_weights: Any = None
        for callback in self._callbacks:
            stack.enter_context(overridden(callback, "on_load_checkpoint", self._put_off))

    def _put_off(self, load: Callable[..., None], _: Any, __: Any, checkpoint: Any) -> None:
        self._loads.append((load, dict(checkpoint)))

    def without_trained_weights(self, content: Any) -> Any:
        """Sets them aside unread, so that each rank can read its own rows later."""
        has_average = any(map(private_stage_3.average_in, self._callbacks))
        if not (has_average and isinstance(content, Mapping) and "averaging_state" in content):
            return content
        self._trained_weights = (content := dict(content)).pop(_CURRENT, None)
        return content

    def shard(self, module: nn.Module) -> None:
        others = private_stage_3.averagers(self._trainer, "StochasticWeightAveraging")
        for average in filter(None, map(private_stage_3.average_in, [*self._callbacks, *others])):
            _shard_like(average.module if isinstance(average, AveragedModel) else average, module)
            if isinstance(average, AveragedModel) and average.n_averaged.is_meta:
                average.n_averaged = torch.zeros_like(average.n_averaged, device="cpu")

    def finish_loading(self, module: nn.Module, load_weights: Callable[[Any], None]) -> None:
        """By now the model holds the checkpoint's weights, which are the average."""
        trained, self._trained_weights = self._trained_weights, None
        while self._loads:
            load, checkpoint = self._loads.pop(0)
            keys = ("state_dict",) if trained is None else ("state_dict", _CURRENT)
            load(self._trainer, module, {**checkpoint, **dict.fromkeys(keys, module.state_dict())})
        if trained is not None:
            load_weights(trained)


@torch.no_grad()
def _shard_like(average: nn.Module, model: nn.Module) -> None:
    """The average stays on its device, and takes the model's values if it has none yet."""
    made: dict[Tensor, Tensor] = {}
    for prefix, module in average.named_modules():
        own = model.get_submodule(prefix)
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        for name, old in [*parameters, *module.named_buffers(recurse=False)]:
            live = getattr(own, name).detach()
            if dtensor.is_stage_3(old) or not (old.is_meta or dtensor.is_stage_3(live)):
                continue
            if old not in made:
                new = live.to("cpu" if old.is_meta else old.device, old.dtype, copy=True)
                if not old.is_meta:
                    new.copy_(old)
                is_parameter = isinstance(old, nn.Parameter)
                made[old] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            setattr(module, name, made[old])
