"""What the Trainer needs in addition at stage 3, where each rank holds only rows of the weights."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from shardq8._compat.lightning.features import module_of
from shardq8._compat.lightning.overrides import Overrides
from shardq8._compat.lightning.strategy import average_in, averagers
from shardq8.optim.placement import dtensor
from shardq8.parallel.engine import engine_of

_CURRENT = "current_model_state"


class ShardedWeights(Overrides):
    """Lets the ranks evaluate unequal numbers of batches, and shards the callbacks' averages.

    WeightAveraging saves the average as a checkpoint's weights, and the trained ones beside it.
    It loads both before the model is sharded, so we put that off until afterwards.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer, self._averagers = trainer, averagers(trainer, "WeightAveraging")
        self._loads: list[tuple[Callable[..., None], Mapping[str, Any]]] = []
        self._trained_weights: Any = None
        for callback in self._averagers:
            self.add(callback, on_load_checkpoint=self._put_off)
        validation = trainer.fit_loop.epoch_loop.val_loop
        for loop in (validation, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            self.add(loop, on_run_end=self._after_all_ranks_batches)
        self._casts: list[Callable[[], object]] = []
        plugins = module_of(trainer, "plugins")
        if type(trainer.precision_plugin) in (plugins.HalfPrecision, plugins.DoublePrecision):
            self.add(trainer.precision_plugin, convert_module=self._cast_later)

    @property
    def _engine(self) -> Any:
        return engine_of(self._trainer.lightning_module)

    def check(self, spawns: bool) -> None:
        """Refuses now what would otherwise fail only after the training."""
        if spawns:
            raise ValueError(
                "Stage 3 cannot hand sharded weights back to the process that spawned or forked "
                "the ranks. Run a script with the default start_method, or use stage=2."
            )
        if self._trainer.state.fn != "fit" or not self._trainer.checkpoint_callbacks:
            return
        module = self._trainer.lightning_module
        own = {id(each) for each in module.modules() if list(each.parameters())}
        if names := [name for name, value in module.hparams.items() if id(value) in own]:
            raise ValueError(
                "A checkpoint would pickle the modules among the hyperparameters, whose weights "
                "stage 3 shards. They are saved anyway, so call "
                f"save_hyperparameters(ignore={names!r})."
            )

    def _cast_later(self, cast: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        """Casting whole weights that are mapped from a file would copy them on every rank."""
        if module is not self._trainer.lightning_module or self._engine:
            return cast(module)
        self._casts.append(lambda: cast(module))
        return module

    def cast_rows(self) -> None:
        """Gives the model the dtype of a "true" precision. Call it once the model is sharded."""
        while self._casts:
            self._casts.pop()()

    def evaluating_a_batch(self) -> AbstractContextManager[None]:
        return self._engine.uneven("a batch")

    def _after_all_ranks_batches(self, end_loop: Callable[[], Any]) -> Any:
        """A rank with fewer batches than another still holds rows that the other needs."""
        self._engine.serve_the_others("its batches")
        return end_loop()

    def _put_off(self, load: Callable[..., None], _: Any, __: Any, checkpoint: Any) -> None:
        self._loads.append((load, dict(checkpoint)))

    def without_trained_weights(self, content: Any) -> Any:
        """Sets a checkpoint's trained weights aside unread, so that a rank can read its rows."""
        has_average = any(map(average_in, self._averagers))
        if has_average and isinstance(content, Mapping) and "averaging_state" in content:
            self._trained_weights = (content := dict(content)).pop(_CURRENT, None)
        return content

    def shard_averages(self, module: nn.Module) -> Any:
        """Call it once the model is sharded and loaded. Returns weights that it must load next."""
        others = averagers(self._trainer, "StochasticWeightAveraging")
        for average in filter(None, map(average_in, [*self._averagers, *others])):
            _shard_like(average.module if isinstance(average, AveragedModel) else average, module)
            if isinstance(average, AveragedModel) and average.n_averaged.is_meta:
                average.n_averaged = torch.zeros_like(average.n_averaged, device="cpu")
        trained, self._trained_weights = self._trained_weights, None
        while self._loads:  # the model holds the checkpoint's weights, which are the average
            load, checkpoint = self._loads.pop(0)
            keys = ("state_dict",) if trained is None else ("state_dict", _CURRENT)
            load(self._trainer, module, {**checkpoint, **dict.fromkeys(keys, module.state_dict())})
        return trained


@torch.no_grad()
def _shard_like(average: nn.Module, model: nn.Module) -> None:
    """Shards an average on its own device. One on the meta device takes the model's values."""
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
                    new.copy_(copy.deepcopy(old))  # if `old` is still in a file, it stays there
                is_parameter = isinstance(old, nn.Parameter)
                made[old] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            setattr(module, name, made[old])
