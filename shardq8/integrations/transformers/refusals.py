"""What cannot work with sharded state, found before anything is changed."""

from typing import Any

from accelerate import DDPCommunicationHookType, DistributedType

from shardq8.distributed import backward_step
from shardq8.distributed.settings import Settings

_OPTIMIZER_ALONE = (
    "leave shardq8.transformers.shard out, and use our optimizer alone. Give a Trainer "
    "optimizer_cls_and_kwargs=(shardq8.AdamW8bit, {'lr': args.learning_rate, 'betas': "
    "(args.adam_beta1, args.adam_beta2), 'eps': args.adam_epsilon})."
)
NO_STAGE_3 = (
    "stage=3 is not available under a Trainer or an Accelerator, which have an FSDP2 mode of their "
    "own. To shard the weights, turn that on, as with TrainingArguments(fsdp=True), "
    + _OPTIMIZER_ALONE
)
_DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def check_accelerator(accelerator: Any, settings: Settings) -> None:
    kind, mesh = accelerator.distributed_type, accelerator.parallelism_config
    if kind not in _DATA_PARALLEL or (mesh and mesh.dp_replicate_size != mesh.total_size):
        mode = "a parallelism_config" if kind in _DATA_PARALLEL else kind.value
        raise ValueError(
            f"shardq8 takes the place of DDP on CPUs and CUDA GPUs, and this job uses {mode}. "
            f"Turn that off, or {_OPTIMIZER_ALONE}"
        )
    if settings.step_in_backward and accelerator.scaler is not None:
        raise ValueError(backward_step.NO_LOSS_SCALING)
    handler = accelerator.ddp_handler
    if settings.stage == 2 and handler and handler.comm_hook != DDPCommunicationHookType.NO:
        raise ValueError("Stage 2 does not use DDP, so it takes no comm hook. Use stage=1.")


def check_arguments(args: Any, settings: Settings) -> None:
    """Of a Trainer."""
    if settings.step_in_backward and args.max_grad_norm > 0:
        raise ValueError(
            backward_step.refusal(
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
    if args.enable_jit_checkpoint and (args.world_size > 1 or settings.step_in_backward):
        raise ValueError(
            "enable_jit_checkpoint saves wherever a signal finds each rank, and sharded state must "
            "be saved by all ranks between the same two steps. Leave it out, and lower save_steps."
        )
