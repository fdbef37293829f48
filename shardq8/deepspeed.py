"""For checkpoints that DeepSpeed wrote. Training under DeepSpeed needs nothing from here."""

import argparse
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from shardq8.errors import CheckpointError
from shardq8.optim.export import export_state_dict
from shardq8.optim.options import OPTION_NAMES

__all__ = ["to_universal"]

_MOMENTS = {"step", "exp_avg", "exp_avg_sq"}


def to_universal(checkpoint: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Converts a ZeRO checkpoint of Adam8bit or AdamW8bit, to resume on another number of ranks.

    Call it in one process. Like DeepSpeed's own converter it unpickles the files, which can run
    any code.

    Args:
        checkpoint: The tag's folder that `engine.save_checkpoint` wrote. It is only read.
        output: A new folder for DeepSpeed's universal checkpoint, which holds fp32 state.
    """
    from deepspeed.checkpoint import ds_to_universal

    source, target = Path(checkpoint).resolve(), Path(output).resolve()
    partitions = sorted(source.glob("*zero_pp_rank_*_optim_states.pt"))
    if not partitions:
        raise FileNotFoundError(f"{source} has no ZeRO optimizer files. Pass the folder of a tag.")
    if target.exists():
        raise FileExistsError(f"{target} exists already.")
    _warn_of_frozen_weights(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        for file in source.iterdir():
            if file in partitions:
                torch.save(_with_fp32_state(file), Path(scratch, file.name))
            else:
                Path(scratch, file.name).symlink_to(file)
        ds_to_universal.main(
            argparse.Namespace(
                input_folder=scratch,
                output_folder=str(target),
                num_extract_workers=1,
                num_merge_workers=1,
                keep_temp_folder=False,
                strict=True,
                inject_missing_state=True,
            )
        )


def _warn_of_frozen_weights(source: Path) -> None:
    for file in sorted(source.glob("*model_states.pt"))[:1]:
        content = torch.load(file, "cpu", weights_only=False, mmap=True)
        stepped = (name for group in content["param_shapes"] for name in group)
        others = {*stepped, *content["buffer_names"], *content["shared_params"]}
        if frozen := [name for name in content["module"] if name not in others]:
            warnings.warn(
                "A universal checkpoint does not restore frozen parameters, such as "
                f"{frozen[0]!r}. Load their values into the model before "
                "deepspeed.initialize.",
                stacklevel=3,
            )


def _with_fp32_state(file: Path) -> dict[str, Any]:
    content = torch.load(file, "cpu", weights_only=False, mmap=True)
    zero = content["optimizer_state_dict"]
    at_stage_3 = "optimizer_state_dict" in zero
    key = "optimizer_state_dict" if at_stage_3 else "base_optimizer_state"
    zero[key] = export_state_dict(zero[key])
    entries, groups = zero[key]["state"].values(), zero[key]["param_groups"]
    if not entries or any(entry.keys() != _MOMENTS for entry in entries):
        raise CheckpointError(
            "DeepSpeed's universal checkpoints hold Adam's two moments and nothing else, and "
            f"{file} has {sorted({name for entry in entries for name in entry})}. Resume on the "
            "same number of ranks, or take the weights alone with DeepSpeed's zero_to_fp32.py."
        )
    if at_stage_3:
        # Its loader gives every group the first one's settings, so only common ones may stay.
        first = groups[0]
        differing = {
            k for k in first if k != "params" and any(g.get(k) != first[k] for g in groups)
        }
        groups[0] = {name: value for name, value in first.items() if name not in differing}
        if lost := sorted(differing - set(OPTION_NAMES)):
            warnings.warn(
                f"At stage 3 a universal checkpoint cannot hold {lost}, which differ between param "
                "groups. The resumed run keeps its own values, so set scheduled ones again.",
                stacklevel=1,
            )
    return content
