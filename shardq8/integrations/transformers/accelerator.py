"""An Accelerator that wraps models as `shardq8.shard` does, where it would use DDP."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8._compat import transformers_private
from shardq8.checkpoint import restoring
from shardq8.comm.group import Group
from shardq8.config import Config
from shardq8.integrations.transformers import (
    refusals,
    saves,
    state_files,
)
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.parallel import setup
from shardq8.parallel.engine import ModelEngine, engine_of, engines_with, release
from shardq8.parallel.unconverted import params_of
from shardq8.parallel.wrappers import LocalModel, unwrapped
from shardq8.parallel.zero1.ddp import Stage1Model

_EVERY_PROCESS_SAVES = (
    "Each holds a shard of the optimizer's state, and they write one folder between them. Move the "
    "call out of any block such as `if accelerator.is_main_process:`."
)


@dataclass
class Sharding:
    config: Config
    group: Group
    wrappers: list[nn.Module]

    def release(self) -> None:
        while self.wrappers:
            release(self.wrappers.pop())


def adapt(accelerator: Any, config: Config) -> None:
    refusals.check_accelerator(accelerator, config)
    _with_its_ddp_options(accelerator, config)
    refusals.check_unprepared(accelerator)
    insert_class(accelerator, ShardedAccelerator)
    accelerator.shardq8 = Sharding(config, ranks_of(accelerator), [])


def insert_class(target: object, ours: type) -> None:
    """Gives an object that the user has constructed the methods of a subclass of ours.

    `ours` comes just before its own base, so a user's overrides run and `super()` finds it.
    """
    if not isinstance(target, ours):
        theirs: type = type(target)
        target.__class__ = _combined(theirs, ours)


@functools.cache
def _combined(theirs: type, ours: type) -> type:
    bases = (ours,) if issubclass(ours, theirs) else (theirs, ours)
    # Model cards and loggers record the class's name.
    return type(theirs.__name__, bases, {"__module__": theirs.__module__})


def ranks_of(accelerator: Any) -> Group:
    home = None if accelerator.device.type == "cpu" else accelerator.device
    return Group(alone=accelerator.num_processes == 1, home=home)


def _with_its_ddp_options(accelerator: Any, config: Config) -> Config:
    options = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
    if accelerator.multi_device:
        options["device_ids"] = [accelerator.device.index]
    return config.with_ddp_options({**options, **config.ddp_options})


class ShardedAccelerator(Accelerator):  # type: ignore[misc]
    shardq8: Sharding

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Prepares the models first, since an optimizer is sharded by its model's engine."""
        places = [None] * len(args) if device_placement is None else device_placement
        if len(args) < 2 or len(places) != len(args):
            return super().prepare(*args, device_placement=device_placement)
        order = sorted(range(len(args)), key=lambda at: not isinstance(args[at], nn.Module))
        prepared = super().prepare(
            *(args[at] for at in order), device_placement=[places[at] for at in order]
        )
        return tuple(prepared[order.index(at)] for at in range(len(args)))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        config, group, wrappers = self.shardq8.config, self.shardq8.group, self.shardq8.wrappers
        if isinstance(model, Stage1Model | LocalModel):
            if model not in wrappers:
                raise TypeError("This model is sharded already. Prepare its .module instead.")
            return model
        if evaluation_mode or not any(param.requires_grad for param in model.parameters()):
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        for earlier in [each for each in wrappers if unwrapped(each) is unwrapped(model)]:
            wrappers.remove(earlier)
            release(earlier)
        # It may have been prepared before, as by an evaluation.
        transformers_private.forget_preparation(model)
        self.unwrap_model(model, keep_fp32_wrapper=False)
        # That mode places, autocasts and compiles, and leaves out only DDP.
        module = super().prepare_model(model, device_placement, evaluation_mode=True)
        transformers_private.forget_preparation(module)
        group.meet("accelerator.prepare")
        wrapper, _ = setup.wrap(module, _with_its_ddp_options(self, config), group)
        wrappers.append(wrapper)
        if self.ddp_handler and isinstance(wrapper, DistributedDataParallel):
            self.ddp_handler.register_comm_hook(wrapper)
        # A script for one process may reach for `model.config`, since Accelerate wraps nothing.
        return module if type(wrapper) is LocalModel else wrapper

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        bare = state_files.bare(optimizer)
        engine = _engine_holding(params_of(bare), self.shardq8.wrappers)
        if not engine.is_attached(bare):
            if getattr(vars(bare).get("step"), "__self__", None) is bare:
                del vars(bare)["step"]  # Accelerate's loss scaling leaves the class's method there
            engine.attach([bare])
        if optimizer in transformers_private.prepared_optimizers(self):
            return optimizer
        # Accelerate places state by way of `state_dict`, and ours is in place.
        placing = False if isinstance(bare, Optimizer8bit) else device_placement
        return super().prepare_optimizer(bare, placing)

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:
        if isinstance(model, Stage1Model | LocalModel):
            model = model.module
        return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        engine = engine_of(model)
        with engine.accumulating() if engine else super().no_sync(model):
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            # With `sync_each_batch`, Accelerate accumulates outside `no_sync`.
            for engine in map(engine_of, () if self.sync_gradients else self.shardq8.wrappers):
                stack.enter_context(engine.accumulating() if engine else contextlib.nullcontext())
            super().backward(loss, **kwargs)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Keeps an earlier save until this one is whole, where Accelerate would remove it first."""
        project, group = self.project_configuration, self.shardq8.group
        group.meet("accelerator.save_state", way_out=_EVERY_PROCESS_SAVES)
        save = functools.partial(self._save_whole, args=args, kwargs=kwargs)
        if project.automatic_checkpoint_naming:
            with saves.numbered(project, group):
                return save(None)
        if output_dir is None:
            raise ValueError("save_state needs a folder, unless automatic_checkpoint_naming is on.")
        target = Path(output_dir).expanduser()  # as Accelerate's `load_state` does
        with saves.named(target, group, self.is_local_main_process) as draft:
            save(str(draft))
        return target

    def _save_whole(self, output_dir: str | None, args: Any, kwargs: Any) -> Any:
        group = self.shardq8.group
        with transformers_private.optimizers_hidden(self) as optimizers:
            saved = super().save_state(output_dir, *args, **kwargs)
        group.everyones(None)  # each rank writes its own random state
        with group.together():
            if self.is_local_main_process:
                saves.sync(Path(saved))
        # The first optimizer's file comes last, and so marks the save as finished.
        for index, each in reversed(list(enumerate(optimizers))):
            state_files.write(each, Path(saved, saves.accelerates_optimizer(index)), group)
        return saved

    def load_state(
        self,
        input_dir: str | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        project, group = self.project_configuration, self.shardq8.group
        group.meet("accelerator.load_state")
        weights_only = (load_kwargs or {}).get("weights_only", True)
        if input_dir is not None:
            saves.finish(Path(input_dir).expanduser(), group, self.is_local_main_process)
        elif project.automatic_checkpoint_naming:
            input_dir = saves.newest_numbered(project, group)

        def check_optimizers(_models: object, input_dir: str) -> None:
            for index, each in enumerate(optimizers):
                path = Path(input_dir, saves.accelerates_optimizer(index))
                loads.enter_context(state_files.loading(each, path, group, weights_only))
            loads.enter_context(group.together())  # for the files that Accelerate reads next

        with (
            restoring.undoing(self._copies()),
            contextlib.ExitStack() as loads,
            transformers_private.optimizers_hidden(self) as optimizers,
            self.register_load_state_pre_hook(check_optimizers),
        ):
            super().load_state(input_dir, load_kwargs, **kwargs)

    def _copies(self) -> list[restoring.Undo | restoring.AttributesUndo]:
        """Copies what Accelerate will load into, since any later file may turn out not to fit."""
        schedulers = [each.scheduler for each in transformers_private.prepared_schedulers(self)]
        models = map(restoring.Undo, transformers_private.prepared_models(self))
        return [*models, restoring.AttributesUndo(*schedulers, self.scaler)]

    def free_memory(self, *objects: Any) -> Any:
        self.shardq8.wrappers.clear()  # one that the user still holds goes on working, as DDP does
        return super().free_memory(*objects)


def _engine_holding(params: Sequence[Tensor], wrappers: Sequence[nn.Module]) -> ModelEngine:
    found = [each for each in engines_with(params) if each.wrapper in wrappers]
    if not found:
        raise ValueError(
            "This optimizer's parameters are in no model that has been prepared for training. "
            "Prepare the model first, or both at once: accelerator.prepare(model, optimizer)."
        )
    if len(found) > 1:
        raise ValueError(
            f"This optimizer has parameters of {len(found)} models, and state is sharded model by "
            "model. Give each model an optimizer, or make them parts of one nn.Module."
        )
    return found[0]
