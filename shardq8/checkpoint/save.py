"""`shardq8.save`, and the steps of it that the integrations use."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8._plain import plain_settings
from shardq8.checkpoint import tree
from shardq8.checkpoint.arguments import Optimizers, all_ranks, listed
from shardq8.checkpoint.background import BACKGROUND, finished
from shardq8.checkpoint.export import saving as export
from shardq8.checkpoint.failures import dropping_locals
from shardq8.checkpoint.format import model_folder, sharded_write, single
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location, PathLike
from shardq8.comm import side_group
from shardq8.comm.group import Group
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.shard_set import require_finished_steps
from shardq8.optim.state.saved import CodecRecord, TensorShard, is_shard
from shardq8.optim.state_dict import saving
from shardq8.parallel.engine import group_of
from shardq8.parallel.wrappers import unwrapped

EVERY_RANK_SAVES = (
    "Each holds a part of the state, and they write one checkpoint between them. Move the call out "
    "of any block such as `if rank == 0:`."
)


@dropping_locals()
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    layout: str = "single",
    extra: Any = None,
    *,
    background: bool = False,
    max_shard_size: int | str = model_folder.DEFAULT_FILE_SIZE,
) -> Future[None] | None:
    """Saves a checkpoint that loads on any number of ranks. Call it on every rank.

    Whatever happens, `path` holds either what it held before or the whole new checkpoint.

    Args:
        path: A local path, or a URL that fsspec knows.
        model: The model, wrapped or not.
        optimizer: One optimizer, a list of them, or None for the weights alone.
        layout: "single" for one torch file, "sharded" for a folder with a file per rank, or
            "safetensors" for the weights alone, in a folder that `from_pretrained` reads.
        extra: Anything else to keep, such as a scheduler's state dict. Rank 0's is saved.
        background: Return once this rank's part is copied, with a Future for the rest.
        max_shard_size: The largest file of the safetensors layout, in bytes or like "5GB".
    """
    optimizers, spread_over = listed(model, optimizer)
    group = spread_over or export.ranks_holding(model.parameters()) or all_ranks(model)
    module = unwrapped(model)
    if group.meet("shardq8.save", str(layout), EVERY_RANK_SAVES)[0] == "safetensors":
        with group.together():
            BACKGROUND.wait()
            if optimizers or extra is not None or background:
                raise ValueError(
                    "layout='safetensors' holds the weights alone, and is written at once. For an "
                    "optimizer, `extra` or a background save, use layout='sharded'."
                )
        export.save(path, module, group, max_shard_size)
        return None
    with group.together():
        require_finished_steps([module])
        content = {
            "state_dict": module.state_dict(),
            "optimizer_states": [
                optimizer_state(each, group, bool(spread_over)) for each in optimizers
            ],
            "extra": extra,
        }
    alike = replicated_weights(module) if spread_over or group.size == 1 else []
    return write(content, path, group, layout, alike, background)


def check_layout(layout: object, background: bool = False) -> None:
    if layout not in ("single", "sharded"):
        raise ValueError(
            f"A checkpoint's layout must be 'single' or 'sharded', not {layout!r}. For the weights "
            "alone, call shardq8.save with layout='safetensors'."
        )
    if background and layout != "sharded":
        raise ValueError("A background save needs layout='sharded'.")


def replicated_weights(module: nn.Module) -> list[Tensor]:
    """Returns the weights that are the same on every rank, so that all can help to write them."""
    ignored = torch_private.names_ignored_by_ddp(module)
    return [param for name, param in module.named_parameters() if name not in ignored]


def optimizer_state(optimizer: Optimizer, group: Group, replicated: bool) -> dict[str, Any]:
    """Returns the optimizer's state dict, with the shard of each tensor that this rank saves.

    An optimizer that is not sharded has all of its state on every rank. If that is `replicated`,
    the ranks take turns by tensor. Otherwise rank 0's counts, as its weights do.
    """
    if not isinstance(optimizer, Optimizer8bit):
        return _as_under_ddp(optimizer, group)
    state_dict = saving.write_with_hooks(optimizer, as_shards=True)
    sharded_over = group_of(optimizer)
    if group.size == 1 or (sharded_over and sharded_over.size > 1):
        return state_dict
    total = sum(each.values.nbytes for each in tree.find(state_dict, is_shard).values())
    done = 0

    def own_turn(_: tree.Path, shard: TensorShard) -> TensorShard:
        nonlocal done
        writer = (done + shard.values.nbytes // 2) * group.size // (total + 1) if replicated else 0
        done += shard.values.nbytes
        return shard if writer == group.rank else TensorShard(shard.values[:0], 0, shard.total)

    return tree.replace(state_dict, is_shard, own_turn)


def _as_under_ddp(optimizer: Any, group: Group) -> dict[str, Any]:
    """Returns another library's state dict, with shards for any optimizer of ours inside it."""
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer's collective
        optimizer.consolidate_state_dict()
        if group.rank:
            return {}
    with saving.checkpointing():
        saved = optimizer.state_dict()
    if isinstance(saved, dict) and isinstance(saved.get("param_groups"), list):
        known = getattr(optimizer, "defaults", ())
        saved = saved | {"param_groups": [plain_settings(g, known) for g in saved["param_groups"]]}
    return saved


@dropping_locals()
def write(
    content: Any,
    path: PathLike,
    group: Group,
    layout: str,
    replicated: Sequence[Tensor] = (),
    background: bool = False,
) -> Future[None] | None:
    """Writes rank 0's `content`, with every rank's shards in it. All ranks must call it."""
    with group.together():
        if background:
            BACKGROUND.make_room()
        else:
            BACKGROUND.wait()
        check_layout(layout, background)
        target = Location.of(path).destination()
        dtensors = tree.find(content, dtensor.is_dtensor).values()
        export.require_stage_3(dtensors)
    # Rank 0 decides, since a path with a time in it differs from rank to rank.
    has_rows = bool(dtensors or tree.find(content, _is_record))
    inner_path, layout, background, has_rows = group.rank_zeros(
        (target.path, layout, background, has_rows)
    )
    target = Location(target.fs, inner_path)
    if has_rows:
        content = _rows_as_shards(content, group)

    if layout == "single":
        single.save(content, group, functools.partial(single.write_file, target))
        return None
    plan = sharded_write.make_plan(content, replicated, group)
    if (side := side_group.if_reachable(group) if background else None) is None:
        sharded_write.write(plan, target, group)
        return finished() if background else None
    with group.together():
        plan = plan.snapshot()
    return BACKGROUND.submit(
        target.path, functools.partial(sharded_write.write, plan, target, side)
    )


def _rows_as_shards(content: Any, group: Group) -> Any:
    """Turns stage 3's weights into TensorShards, and joins the ranks' records of their scales."""
    shards: dict[object, TensorShard] = {}

    def shard_of(_: tree.Path, weight: Tensor) -> TensorShard:
        rows = dtensor.local(weight).detach()
        start = dtensor.box(weight).origin(weight.shape) if rows.numel() else 0
        shard = TensorShard(rows.reshape(-1), start, weight.numel(), tuple(weight.shape))
        # Tied weights get one object. Only rank 0's choice counts, and it has rows of each.
        identity = (rows.data_ptr(), weight.shape) if rows.numel() else id(weight)
        return shards.setdefault(identity, shard.divided(*dtensor.replica_of(weight)))

    content = tree.replace(content, dtensor.is_stage_3, shard_of)
    own = {path: record.more for path, record in tree.find(content, _is_record).items()}
    everyones = group.collect(own)

    def joined(path: tree.Path, record: CodecRecord) -> str:
        return record.joined([each[path] for each in everyones if path in each])

    return tree.replace(content, _is_record, joined)


def _is_record(node: object) -> bool:
    return isinstance(node, CodecRecord)


def remove(path: PathLike) -> None:
    """Removes a checkpoint, once the background saves that may succeed it are whole."""
    BACKGROUND.after_saves(functools.partial(folders.remove, Location.of(path)))
