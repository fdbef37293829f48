"""Tells those who come from the FSDP, ModelParallel and DeepSpeed strategies what to pass here."""

from collections.abc import Mapping
from typing import Any

_ADVICE = {
    "offload_optimizer offload_optimizer_device": (
        "Pass offload=True, which keeps the optimizer's state on the host."
    ),
    "cpu_offload offload_parameters offload_params_device remote_device": (
        'Pass stage=3 and offload="all", which keeps weights, gradients and state on the host.'
    ),
    "nvme_path params_buffer_count params_buffer_size max_in_cpu optimizer_buffer_count block_size "
    "queue_depth single_submit overlap_events thread_count pin_memory": (
        'shardq8 offloads nothing to NVMe. Pass stage=3 and offload="all" to use host memory, '
        "which needs no other setting."
    ),
    "auto_wrap_policy": (
        "Pass stage=3, which gathers the model's repeated layers one at a time. To choose others, "
        "add blocks=[MyLayer]."
    ),
    "sharding_strategy": (
        "Pass stage=3 for FULL_SHARD, stage=2 for SHARD_GRAD_OP, and add shard_size=<ranks on a "
        "node> for HYBRID_SHARD. The nearest to NO_SHARD is stage=1."
    ),
    "device_mesh data_parallel_size": (
        "All ranks are data-parallel. To shard within groups of n ranks, pass shard_size=n."
    ),
    "tensor_parallel_size parallelize_fn": (
        "It has no tensor parallelism. Pass stage=3 in place of fully_shard, or keep "
        "ModelParallelStrategy and give it shardq8.AdamW8bit."
    ),
    "activation_checkpointing_policy partition_activations cpu_checkpointing "
    "contiguous_memory_optimization synchronize_checkpoint_boundary": (
        "Pass activation_checkpointing=True, which recomputes each block in backward. To choose "
        "the blocks, add blocks=[MyLayer]."
    ),
    "state_dict_type save_distributed_checkpoint": (
        'Pass checkpoint_layout="sharded" for a file per rank, or "single" for one file.'
    ),
    "mixed_precision loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale": (
        'Pass precision="bf16-mixed", "bf16-true" or "16-mixed" to the Trainer or to Fabric.'
    ),
    "reduce_bucket_size allgather_bucket_size": (
        "At stages 1 and 2, pass bucket_cap_mb, which is in MiB. Stage 3 sends one block at a time."
    ),
    "config zero_optimization": (
        "Pass stage=1, 2 or 3 for ZeRO's stage, offload=True for offload_optimizer, and "
        'offload="all" for offload_param. Precision, clipping and accumulation are set on the '
        "Trainer, and configure_optimizers makes the optimizer."
    ),
    "param_init_fn": "Build the model on the meta device, and pass stage=3.",
    "ignored_modules ignored_states": "Stage 3 shards every parameter, and stages 1 and 2 none.",
    "exclude_frozen_parameters": "Remove their weights in on_save_checkpoint.",
    "load_full_weights": "Leave it out: any checkpoint loads at any stage.",
    "use_orig_params sync_module_states device_id backward_prefetch forward_prefetch "
    "limit_all_gathers sub_group_size contiguous_gradients overlap_comm allgather_partitions "
    "reduce_scatter zero_allow_untested_optimizer logging_batch_size_per_gpu logging_level": (
        "Leave it out: shardq8 needs no such setting."
    ),
}
_BY_OPTION = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def refuse(options: Mapping[str, Any]) -> None:
    """Raises if some of the options are those strategies', and names ours for each of them."""
    if names := [name for name, value in options.items() if _is_theirs(name, value)]:
        lines = (f"ShardQ8Strategy has no option {name!r}. {_BY_OPTION[name]}" for name in names)
        raise TypeError("\n".join(lines))


def _is_theirs(name: str, value: object) -> bool:
    if name in ("device_mesh", "mixed_precision") and value is None:
        return False  # DDP has these too, and LightningCLI passes its defaults
    if name == "mixed_precision":
        from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy  # a slow import

        return isinstance(value, MixedPrecision | MixedPrecisionPolicy)
    return name in _BY_OPTION
