"""Saves a model's weights in the safetensors layout, for `shardq8.save` and `save_pretrained`.

Rank 0 writes, as it does in transformers, so the ranks need no shared file system. At stage 3 it
asks the others for their rows, a few megabytes at a time, as its files come to need them.
"""

import inspect
import os
import tempfile
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from shardq8._compat import transformers_saving
from shardq8._log import log
from shardq8.checkpoint.export import model_files
from shardq8.checkpoint.export.rows import RowSupply
from shardq8.checkpoint.failures import dropping_locals
from shardq8.checkpoint.format import model_folder, safetensors
from shardq8.checkpoint.store.folders import WeightFiles
from shardq8.checkpoint.store.location import Location, PathLike
from shardq8.comm.group import Group
from shardq8.optim.placement import dtensor
from shardq8.optim.shard_set import require_finished_steps
from shardq8.optim.state_dict.matching import without_wrappers
from shardq8.parallel import setup
from shardq8.parallel.gathered import gathered

_NEED_WHOLE_WEIGHTS = (
    "variant",
    "push_to_hub",
    "use_flashpack",
    "distributed_checkpoint",
    "path_initial_model_for_weight_conversion",
)
EVERY_RANK_SAVES = (
    "At stage 3 each holds some rows of every weight. Move the call out of any block such as "
    "`if rank == 0:`. Only rank 0 writes."
)


def save(path: PathLike, module: nn.Module, group: Group, max_shard_size: int | str) -> None:
    """Writes the Hugging Face model that `module` is or wraps, or else its own state dict."""
    inner = [(name, each) for name, each in module.named_modules() if _is_hugging_face(each)]
    everything = set(module.parameters())
    model = next((each for _, each in inner if set(each.parameters()) == everything), module)
    if inner and not _is_hugging_face(model) and group.rank == 0:
        log.warning(
            "This model has weights outside its Hugging Face model %r, so all keep their own "
            "names, which from_pretrained does not know. For that, save the submodule.",
            inner[0][0],
        )
    if model_files.diffusers_base(model) and hasattr(model, "peft_config") and group.rank == 0:
        log.warning(
            "This model's adapter changes its weights' names, so from_pretrained cannot read them. "
            "For that, call fuse_lora() and unload_lora() first. For the adapter alone, call "
            "save_lora_adapter inside shardq8.gathered."
        )
    if _has_adapter(model):
        save_adapter(path, model, group, {})
    else:
        _save_weights(path, model, group, {"max_shard_size": max_shard_size})


def ranks_holding(weights: Iterable[Any]) -> Group | None:
    """Returns the ranks over which stage 3 has sharded any of these weights."""
    sharded = next(filter(dtensor.is_stage_3, weights), None)
    return None if sharded is None else getattr(sharded.device_mesh, dtensor.ROW_SPLIT).world


def require_stage_3(weights: Iterable[Any]) -> None:
    if not all(map(dtensor.is_stage_3, filter(dtensor.is_dtensor, weights))):
        raise TypeError(
            "This model is sharded by FSDP2. Use torch.distributed.checkpoint, or let "
            "shardq8.shard do the sharding with stage=3."
        )


def _is_hugging_face(module: nn.Module) -> bool:
    return bool(model_files.library_base(module))


def _has_adapter(model: nn.Module) -> bool:
    is_added = model_files.transformers_base(model) and transformers_saving.has_adapter(model)
    return bool(is_added or model_files.peft_base(model))


def route_save_pretrained(root: nn.Module) -> None:
    """Makes `save_pretrained` a collective on the modules of a model whose weights are sharded."""
    for module in root.modules():
        if callable(getattr(type(module), "save_pretrained", None)):
            # A bound method follows a deep copy, and is pickled as the class's own.
            vars(module).setdefault("save_pretrained", types.MethodType(save_pretrained, module))


@dropping_locals()
def save_pretrained(model: Any, save_directory: PathLike, *args: Any, **kwargs: Any) -> Any:
    """Saves as the model's class does. While the weights are sharded, call it on every rank."""
    own = type(model).save_pretrained
    names = list(inspect.signature(own).parameters)[2:]
    options = dict(zip(names, args, strict=False)) | kwargs
    given = options.get("state_dict")
    group = ranks_holding(model.parameters() if given is None else given.values())
    if group is None:
        return own(model, save_directory, *args, **kwargs)
    is_main = str(bool(options.pop("is_main_process", True)))
    if "True" not in group.meet("save_pretrained", is_main, EVERY_RANK_SAVES):
        return None
    path = os.path.abspath(save_directory)  # the libraries know neither URLs nor `~`
    if obstacle := _obstacle(model, options):
        if given is not None:
            raise ValueError(f"At stage 3, {obstacle} cannot take a sharded state_dict. Omit it.")
        if group.rank == 0:
            log.warning("Because of %s, every rank gathers the whole model to save it.", obstacle)
        with gathered(model), group.together():
            if group.rank == 0:
                own(model, save_directory, *args, **kwargs)
    elif _has_adapter(model):
        save_adapter(path, model, group, options)
    else:
        usual_size = inspect.signature(own).parameters["max_shard_size"].default
        _save_weights(path, model, group, {"max_shard_size": usual_size} | options)
    return None


def _obstacle(model: Any, options: Mapping[str, Any]) -> str | None:
    """Names what only the class's own method can do, if anything."""
    base = model_files.library_base(model)
    if base is None or type(model).save_pretrained is not base.save_pretrained:
        return f"{type(model).__name__}'s own save_pretrained"
    if getattr(model, "hf_quantizer", None) and not _has_adapter(model):
        return "its quantized weights"
    if model_files.diffusers_base(model) and not options.get("safe_serialization", True):
        return "safe_serialization=False"
    return next((f"the option {name}" for name in _NEED_WHOLE_WEIGHTS if options.get(name)), None)


def save_adapter(path: PathLike, model: Any, group: Group, options: Mapping[str, Any]) -> None:
    """PEFT picks and gathers the adapter's weights, and writes them into a scratch folder."""
    with tempfile.TemporaryDirectory() as scratch:
        with group.together():
            require_finished_steps([model])
            target = Location.of(path)
            if group.rank == 0 and (card := target / "README.md").is_file():
                Path(scratch, card.name).write_bytes(card.read())  # PEFT adds to it
        with group.together():
            if model_files.peft_base(model):
                type(model).save_pretrained(
                    model, scratch, **options, is_main_process=group.rank == 0
                )
            else:
                _write_added_adapter(Path(scratch), model, options)
        with group.together():
            for folder, _, names in os.walk(scratch) if group.rank == 0 else ():
                inner = os.path.relpath(folder, scratch)
                if names:
                    files = model_files.files_in(Path(folder))
                    model_folder.write(target if inner == "." else target / inner, None, files)


def _write_added_adapter(folder: Path, model: Any, options: Mapping[str, Any]) -> None:
    """Does as transformers does after `add_adapter`, where it would gather on rank 0 alone."""
    if len(active := model.active_adapters()) > 1:
        raise ValueError("Several adapters are active. Call set_adapter, and save one at a time.")
    prefix = "base_model.model." * bool(options.get("save_peft_format", True))
    adapter = model.get_adapter_state_dict(state_dict=options.get("state_dict"))
    weights = {prefix + name: values for name, values in adapter.items()}
    with (folder / model_folder.ADAPTER_WEIGHTS).open("wb") as file:
        safetensors.write(model_folder.entries(weights), file, checksums=False)
    model.peft_config[active[0]].save_pretrained(str(folder))
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _save_weights(path: PathLike, model: Any, group: Group, options: Mapping[str, Any]) -> None:
    with group.together():
        require_finished_steps([model])
        target, most_bytes = Location.of(path), model_folder.file_bytes(options["max_shard_size"])
        state = model.state_dict() if options.get("state_dict") is None else options["state_dict"]
        state = {without_wrappers(name): values for name, values in state.items()}
        require_stage_3(state.values())
        rows = RowSupply(state, group)
        if (name := model_files.first_unstorable(weights := rows.weights)) is not None:
            raise TypeError(
                f"safetensors cannot hold {name!r}, which is no dense tensor with values. Save "
                "with layout='single', or save a submodule without it."
            )
    rows.require_alike()
    with group.together():
        if group.rank:
            rows.serve()
            return
        try:
            small_files = {}
            if model_files.library_base(model):
                if getattr(model, "hf_quantizer", None):
                    raise ValueError("This model is quantized. Call its save_pretrained.")
                small_files = model_files.config_files(model, model.dtype)
                is_original = options.get("save_original_format", True)
                weights = model_files.saved_weights(model, weights, is_original)
            rows.expect(model_folder.in_file_order(weights).values())
            is_diffusers = model_files.diffusers_base(model)
            names = WeightFiles.DIFFUSERS if is_diffusers else WeightFiles.TRANSFORMERS
            model_folder.write(target, weights, small_files, most_bytes, names)
        finally:
            rows.dismiss()


setup.after_sharding_weights.append(route_save_pretrained)
