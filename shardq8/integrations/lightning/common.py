"""What the Trainer's strategy and Fabric's have in common."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8._plain import plain_settings
from shardq8.checkpoint import reading, save
from shardq8.checkpoint.format import single
from shardq8.checkpoint.store.location import PathLike
from shardq8.comm.group import Group
from shardq8.config import Settings
from shardq8.integrations.lightning import registry, save_request
from shardq8.integrations.lightning.private import StrategyInternals
from shardq8.optim.convert import as_selectors, checked_options
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.parallel import api
from shardq8.parallel.zero2 import in_backward


class CommonStrategy(StrategyInternals):
    def __init__(
        self,
        stage: int = 1,
        codec: str | None = None,
        fp32_state: Iterable[str | type[nn.Module]] | None = (),
        checkpoint_layout: str = "single",
        *,
        gradient_as_bucket_view: bool = True,
        min_8bit_size: int | None = None,
        backend: str | None = None,
        stochastic_rounding: bool | None = None,
        master_weights: bool | None = None,
        skip_nonfinite: bool | None = None,
        offload: bool | None = None,
        step_in_backward: bool = False,
        clip_value: float | None = None,
        compress: bool = False,
        shard_size: int | None = None,
        blocks: Iterable[str | type[nn.Module]] | None = None,
        **kwargs: Any,
    ) -> None:
        """Data-parallel training with sharded 8-bit optimizer state.

        Args:
            stage: 1 shards the state, 2 the gradients too, and 3 the weights as well.
            codec: "lattice", "dynamic" or "fp32". None leaves each optimizer its default.
            fp32_state: Module types and name patterns whose parameters keep fp32 state. With the
                dynamic codec embeddings do too, unless this is None.
            checkpoint_layout: "single" for one file, or "sharded" for a file per rank.
            gradient_as_bucket_view: DDP's option. Without it stage 1 holds each gradient twice.
            min_8bit_size: This and the next five are the optimizers' options of the same names.
                None leaves each optimizer its own.
            step_in_backward: At stage 2, steps each bucket during backward, and frees its
                gradients.
            clip_value: With `step_in_backward`, limits each element of the gradients to this size.
            compress: At stage 2, sends gradients and updates in 8 bits.
            shard_size: Shards within groups of so many consecutive ranks. By default, over all.
            blocks: At stage 3, module types and name patterns that are gathered one at a time. By
                default, the model's repeated layers.
            kwargs: Passed to DDPStrategy.
        """
        if hasattr(sys, "ps1") or sys.flags.interactive:
            kwargs.setdefault("start_method", "fork")  # a notebook cannot be run again as a script
        settings = Settings(stage, step_in_backward, clip_value, compress, shard_size, blocks)
        kwargs = plain_settings(kwargs, ("bucket_cap_mb_list", "device_ids"))
        super().__init__(gradient_as_bucket_view=gradient_as_bucket_view, **kwargs)
        settings.check_ddp_options(self._ddp_options)
        save.check_layout(checkpoint_layout)
        if settings.stage > 1 and self._has_comm_hook:
            raise ValueError(
                f"Stage {stage} does not use DDP, so it takes no comm hook. Use stage=1."
            )
        if self._averages_models:
            raise ValueError(
                "Model averaging lets the ranks' weights differ, which sharded state cannot "
                "follow. Use DDPStrategy with shardq8.AdamW8bit."
            )
        self.stage, self.checkpoint_layout = settings.stage, checkpoint_layout
        self._settings = settings
        given = codec, min_8bit_size, backend, stochastic_rounding, master_weights, skip_nonfinite
        self._options = checked_options((*given, offload))
        self.codec = self._options.get("codec")
        self.fp32_state = None if fp32_state is None else as_selectors(fp32_state)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        registry.register(strategy_registry, cls)

    @property
    def _group(self) -> Group:
        return Group(alone=self._is_one_process, home=self.root_device)

    @contextmanager
    def _off_the_device(self, empty_init: bool | None) -> Iterator[None]:
        """For building a stage 3 model, which may not fit there whole."""
        place = torch.device("meta") if empty_init else nullcontext()
        with place, self._precision_in_use.tensor_init_context():
            yield

    def _wrap(self, module: nn.Module) -> Any:
        options = dict(self._ddp_options)
        if self.root_device.type != "cpu":
            options["device_ids"] = [self.root_device.index]
        elif self.stage == 3:
            options["device_ids"] = ["cpu"]
        scaler = getattr(self._precision_in_use, "scaler", None)
        if self._settings.step_in_backward and scaler is not None and scaler.is_enabled():
            raise ValueError(in_backward.NO_LOSS_SCALING)
        return api.wrap(module, self._chosen_settings(), self._group, options)

    def _chosen_settings(self) -> Settings:
        return dataclasses.replace(self._settings, stage=self.stage)

    def _attach(self, wrapper: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        guard = self.fp32_state is not None
        options = self._options | {"codec": self.codec}
        api.attach(wrapper, optimizers, options, self.fp32_state or (), guard_embeddings=guard)
        for optimizer in optimizers:  # Lightning refuses to clip for one that unscales by itself
            if isinstance(optimizer, Optimizer8bit):
                torch_private.leave_unscaling_to_the_scaler(optimizer)

    def _own_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """No collective of ours here: Lightning may ask on one rank alone."""
        if (
            isinstance(optimizer, Optimizer8bit)
            and self._layout == "single"
            and self._is_one_process
        ):
            return optimizer.state_dict()
        return save.optimizer_state(optimizer, self._group, replicated=False)

    @property
    def _layout(self) -> str:
        return save_request.current().layout or self.checkpoint_layout

    def _write(
        self,
        content: dict[str, Any],
        path: PathLike,
        storage_options: Any,
        replicated: Sequence[Tensor],
        background: bool = False,
    ) -> None:
        save_request.check_io(self, self._layout)
        if save_request.has_own_io(self):
            hand_over = functools.partial(self._save_through_plugin, path, storage_options)
            single.save(content, self._group, hand_over)
        elif storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO plugin that understands them.")
        else:
            save.write(content, path, self._group, self._layout, replicated, background)

    def _save_through_plugin(self, path: Any, storage_options: Any, content: Any) -> None:
        self.checkpoint_io.save_checkpoint(content, path, storage_options=storage_options)

    def _read(self, path: Any, weights_only: bool | None) -> Any:
        if not save_request.has_own_io(self):
            is_whole = self.stage != 3 or self._is_one_process
            return reading.read(path, self._group, weights_only, whole_weights=is_whole).content
        with self._group.together():
            return self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)
