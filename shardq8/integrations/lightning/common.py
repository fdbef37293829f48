"""What the Trainer's strategy and Fabric's have in common."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import old_pickles, torch_private
from shardq8._compat.lightning.strategy import StrategyInternals
from shardq8._plain import plain_settings
from shardq8.checkpoint import reading, save
from shardq8.checkpoint.format import single
from shardq8.comm.group import Group
from shardq8.config import NO_LOSS_SCALING, Config, Selectors, shows_options
from shardq8.integrations.lightning import peer_options, registry
from shardq8.integrations.lightning.saving import save_call
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.parallel import meta_init, setup
from shardq8.parallel.engine import ModelEngine


class CommonStrategy(StrategyInternals):
    @shows_options
    def __init__(
        self,
        stage: int = Config.stage,
        codec: str | None = None,
        fp32_state: Selectors | None = Config.fp32_state,
        checkpoint_layout: str = "single",
        *,
        gradient_as_bucket_view: bool = True,
        **kwargs: Any,
    ) -> None:
        """Data-parallel training with sharded 8-bit optimizer state.

        With the dynamic codec, embeddings keep fp32 state unless `fp32_state` is None.

        Args:
            checkpoint_layout: "single" for one file, or "sharded" for a file per rank.
            gradient_as_bucket_view: DDP's option. Without it stage 1 holds each gradient twice.
            kwargs: Passed to DDPStrategy.
        """
        peer_options.refuse(kwargs)
        if hasattr(sys, "ps1") or sys.flags.interactive:
            kwargs.setdefault("start_method", "fork")  # a notebook cannot be run again as a script
        kwargs.update(stage=stage, codec=codec, fp32_state=fp32_state)
        config = Config.taken_from(kwargs, guards_embeddings=fp32_state is not None)
        kwargs = plain_settings(kwargs, ("bucket_cap_mb_list", "device_ids"))
        super().__init__(gradient_as_bucket_view=gradient_as_bucket_view, **kwargs)
        self._config = config.with_ddp_options(self._ddp_options)
        save.check_layout(checkpoint_layout)
        if self._has_comm_hook:
            config.require_comm_hooks()
        if self._averages_models:
            raise ValueError(
                "Model averaging lets the ranks' weights differ, which sharded state cannot "
                "follow. Use DDPStrategy with shardq8.AdamW8bit."
            )
        self.checkpoint_layout = checkpoint_layout

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_config" not in state:
            options = old_pickles.take_strategy_options(state)
            guards = options["fp32_state"] is not None
            state["_config"] = Config.taken_from(options, guards_embeddings=guards)
        vars(self).update(state)

    @property
    def stage(self) -> int:
        return self._config.stage

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        registry.register(strategy_registry, cls)

    @property
    def _group(self) -> Group:
        return Group(alone=self._is_one_process, home=self.root_device)

    @property
    def _holds_rows(self) -> bool:
        """Whether each rank is to hold only some rows of the weights."""
        return self._config.keeps_rows(self._is_one_process, self.root_device)

    @contextmanager
    def _init_context(self, empty_init: bool | None, usual: Callable[..., Any]) -> Iterator[None]:
        """Keeps a new model off the device if it is to be sharded, since it may not fit there."""
        if self._config.shards_weights:
            place = torch.device("meta") if empty_init else nullcontext()
            with place, meta_init.counting_writes(), self._precision_in_use.tensor_init_context():
                yield
        else:
            with usual(empty_init):
                yield

    def _wrap(self, module: nn.Module) -> Any:
        options = dict(self._ddp_options)
        if self.root_device.type != "cpu":
            options["device_ids"] = [self.root_device.index]
        elif self._config.shards_weights:
            options["device_ids"] = ["cpu"]
        scaler = getattr(self._precision_in_use, "scaler", None)
        if self._config.step_in_backward and scaler is not None and scaler.is_enabled():
            raise ValueError(NO_LOSS_SCALING)
        return setup.wrap(module, self._config_for_job().with_ddp_options(options), self._group)[0]

    def _config_for_job(self) -> Config:
        return self._config

    def _attach(self, engine: ModelEngine, optimizers: Sequence[Optimizer]) -> None:
        engine.attach(optimizers)
        for optimizer in optimizers:  # Lightning refuses to clip for one that unscales by itself
            if isinstance(optimizer, Optimizer8bit):
                torch_private.leave_unscaling_to_the_scaler(optimizer)

    def _own_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns this rank's state with no collective, since Lightning may ask only one rank."""
        is_whole = self._layout == "single" and self._is_one_process
        if is_whole and isinstance(optimizer, Optimizer8bit):
            return optimizer.state_dict()
        return save.optimizer_state(optimizer, self._group, replicated=False)

    @property
    def _layout(self) -> str:
        return save_call.current().layout or self.checkpoint_layout

    def _write(
        self,
        content: dict[str, Any],
        path: Any,
        storage_options: Any,
        replicated: Sequence[Tensor],
        background: bool = False,
    ) -> None:
        save_call.check_io(self, self._layout)
        if save_call.has_own_io(self):
            plugin, options = self.checkpoint_io, {"storage_options": storage_options}
            single.save(
                content, self._group, lambda it: plugin.save_checkpoint(it, path, **options)
            )
        elif storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO plugin that understands them.")
        else:
            save.write(content, path, self._group, self._layout, replicated, background)

    def _read(self, path: Any, weights_only: bool | None) -> Any:
        if not save_call.has_own_io(self):
            is_whole = not self._holds_rows
            return reading.read(path, self._group, weights_only, whole_weights=is_whole).content
        with self._group.together():
            return self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
