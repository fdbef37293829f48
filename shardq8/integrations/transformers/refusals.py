"""Refuses what cannot work under a Trainer or an Accelerator, before anything is changed."""

from typing import Any

from accelerate import DDPCommunicationHookType, DistributedType

from shardq8._compat import transformers_private
from shardq8.config import NO_LOSS_SCALING, Config, not_in_backward

_DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def check_accelerator(accelerator: Any, config: Config) -> None:
    kind, mesh = accelerator.distributed_type, accelerator.parallelism_config
    if kind not in _DATA_PARALLEL or (mesh and mesh.dp_replicate_size != mesh.total_size):
        mode = "a parallelism_config" if kind in _DATA_PARALLEL else kind.value
        raise ValueError(
            f"shardq8 takes the place of DDP on CPUs and CUDA GPUs, and this job uses {mode}. "
            "Turn that off, or leave shardq8.transformers.shard out and use one of our optimizers, "
            "such as shardq8.AdamW8bit, by itself."
        )
    if config.step_in_backward and accelerator.scaler is not None:
        raise ValueError(NO_LOSS_SCALING)
    handler = accelerator.ddp_handler
    if handler and handler.comm_hook != DDPCommunicationHookType.NO:
        config.require_comm_hooks()


def check_trainer(trainer: Any, config: Config) -> None:
    args = trainer.args
    if getattr(trainer.model, "is_distributed_loading_by_transformers", False):
        raise ValueError(
            "This model was sharded as it was loaded, by its distributed_config. Leave that out, "
            "or leave shardq8.transformers.shard out and use one of our optimizers by itself."
        )
    if config.step_in_backward and args.max_grad_norm > 0:
        raise ValueError(
            not_in_backward(
                f"Clipping by the global norm, with max_grad_norm={args.max_grad_norm},",
                "It is on by default: set max_grad_norm=0 in TrainingArguments, and pass "
                "clip_value=... if you want to clip",
            )
        )
    if args.n_gpu > 1:
        raise ValueError(
            f"This one process sees {args.n_gpu} GPUs, so the Trainer would use nn.DataParallel, "
            f"which cannot shard. Start it with `torchrun --nproc-per-node {args.n_gpu}`, or show "
            "it one GPU with CUDA_VISIBLE_DEVICES."
        )
    if args.enable_jit_checkpoint and (args.world_size > 1 or config.step_in_backward):
        raise ValueError(
            "enable_jit_checkpoint saves wherever a signal finds each rank, and sharded state must "
            "be saved by all ranks between the same two steps. Leave it out, and lower save_steps."
        )


def check_unprepared(accelerator: Any) -> None:
    if transformers_private.prepared_optimizers(accelerator):
        raise RuntimeError(
            "An optimizer has been prepared already. Call shardq8.transformers.shard before the "
            "first accelerator.prepare() or trainer.train()."
        )


def check_fsdp_or_deepspeed(trainer: Any, config: Config) -> None:
    """Checks a Trainer in its FSDP or DeepSpeed mode."""
    state = trainer.accelerator.state
    library = "DeepSpeed" if trainer.is_deepspeed_enabled else "FSDP"
    if unused := [name for name in (*config.chosen, *config.ddp_options) if name != "fp32_state"]:
        raise ValueError(
            f"{library} does the sharding in this Trainer, so shardq8 cannot apply "
            f"{' or '.join(unused)}. Leave that out, or turn {library} off."
        )
    if trainer.is_deepspeed_enabled:
        if "optimizer" in state.deepspeed_plugin.deepspeed_config:
            raise ValueError(
                'The DeepSpeed config has an "optimizer", which would be used in place of ours. '
                "Remove that entry, and the optimizer follows TrainingArguments."
            )
    elif state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("shardq8 does not run under FSDP1. Set fsdp_config={'version': 2}.")
    check_unprepared(trainer.accelerator)
