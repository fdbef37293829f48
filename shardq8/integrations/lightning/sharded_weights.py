"""What the Trainer needs in addition at stage 3, where each rank holds only rows of the weights."""

import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from shardq8._compat.lightning.features import module_of
from shardq8._compat.lightning.overrides import Overrides
from shardq8._compat.lightning.strategy import average_in, averagers, swap_device_of_average
from shardq8.optim.placement import dtensor
from shardq8.parallel import meta_init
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
        self._devices: dict[nn.Module | None, torch.device] = {}
        """For each average that is still whole, the device to which its rows are to go."""
        for callback in self._averagers:
            copy_in_place = functools.partial(self._copy_off_the_gpu, callback)
            self.add(callback, setup=copy_in_place, on_load_checkpoint=self._put_off)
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

    def _copy_off_the_gpu(
        self, callback: Any, set_up: Callable[..., None], trainer: Any, module: Any, stage: str
    ) -> None:
        """Keeps WeightAveraging's whole copy of the model off the GPU, where it may not fit."""
        if stage != "fit" or self._engine:
            set_up(trainer, module, stage=stage)
            return
        module.configure_model()  # as the callback is about to
        place = torch.device("meta" if meta_init.has_parameters(module) else "cpu")
        chosen = swap_device_of_average(callback, place)
        try:
            set_up(trainer, module, stage=stage)
        finally:
            swap_device_of_average(callback, chosen)
        device = torch.device(chosen or trainer.strategy.root_device)
        if device.type != "meta":
            self._devices[average_in(callback)] = device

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
            device = self._devices.pop(average, None)
            inner = average.module if isinstance(average, AveragedModel) else average
            _shard_like(inner, module, device)
            if isinstance(average, AveragedModel) and average.n_averaged.is_meta:
                average.n_averaged = torch.zeros_like(average.n_averaged, device="cpu")
            if device is not None:
                average.to(device)  # for the buffers, and the parameters that stay whole
        trained, self._trained_weights = self._trained_weights, None
        while self._loads:  # the model holds the checkpoint's weights, which are the average
            load, checkpoint = self._loads.pop(0)
            keys = ("state_dict",) if trained is None else ("state_dict", _CURRENT)
            load(self._trainer, module, {**checkpoint, **dict.fromkeys(keys, module.state_dict())})
        return trained


@torch.no_grad()
def _shard_like(average: nn.Module, model: nn.Module, device: torch.device | None) -> None:
    """Shards an average, onto `device` if given. A tensor without values takes the model's."""
    made: dict[Tensor, Tensor] = {}
    for prefix, module in average.named_modules():
        own = model.get_submodule(prefix)
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        for name, old in [*parameters, *module.named_buffers(recurse=False)]:
            live = getattr(own, name).detach()
            if dtensor.is_stage_3(old) or not (old.is_meta or dtensor.is_stage_3(live)):
                continue
            if old not in made:
                own_device = "cpu" if old.is_meta else old.device
                new = live.to(device or own_device, old.dtype, copy=True)
                if not old.is_meta:
                    new.copy_(copy.deepcopy(old))  # if `old` is still in a file, it stays there
                is_parameter = isinstance(old, nn.Parameter)
                made[old] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            setattr(module, name, made[old])
