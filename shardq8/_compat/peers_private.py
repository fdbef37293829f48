"""Reading the files of torch.distributed.checkpoint and DeepSpeed needs these private names."""

import contextlib
import importlib
import io
import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shardq8._compat.library import Library

_DCP = "torch.distributed.checkpoint"
DCP_METADATA_NAMES = {
    f"{_DCP}.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex "
    "StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
    "collections": "OrderedDict",
}
"""A `.metadata` file is a pickle of these, of dtypes and of a path. None of them runs code."""

_DEEPSPEED_CLASSES = {
    "runtime.fp16.loss_scaler": "DynamicLossScaler LossScaleConfig LossScaleProfile LossScaler",
    "runtime.zero.config": "ZeroStageEnum",
    "utils.tensor_fragment": "fragment_address",
}


@Library("torch").needed_for("reading a folder of torch.distributed.checkpoint")
def unflattened(flat: dict[str, Any], paths: Mapping[str, Any]) -> dict[str, Any]:
    return importlib.import_module(_DCP)._nested_dict.unflatten_state_dict(flat, paths)


def deepspeeds_plain_classes() -> list[type]:
    """Returns the classes that DeepSpeed pickles into every checkpoint. They only hold numbers."""
    return [
        cls
        for module, names in _DEEPSPEED_CLASSES.items()
        for name in names.split()
        if (cls := getattr(importlib.import_module(f"deepspeed.{module}"), name, None))
    ]


@Library("deepspeed").needed_for("reading a ZeRO checkpoint")
def zero_parameters(
    is_zero_3: bool,
    flat_groups: Sequence[Sequence[Tensor]],
    shapes: Sequence[Mapping[str, Any]],
    paddings: Any = None,
) -> dict[str, Any]:
    """Has zero_to_fp32 cut each rank's flat groups into parameters.

    Its public functions cannot be used, since they unpickle anything and drop the moments. For
    ZeRO-3 it gives objects that `contiguous()` gathers, and otherwise views of the joined groups.
    """
    reader, found = importlib.import_module("deepspeed.utils.zero_to_fp32"), dict[str, Any]()
    arguments = found, len(flat_groups), flat_groups, [types.SimpleNamespace(param_shapes=shapes)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if is_zero_3:
            reader._zero3_merge_trainable_params(*arguments)
        else:
            reader._zero2_merge_trainable_params(*arguments, *[paddings] * bool(paddings))
    return found
