"""What the server that ranks are forked from has imported."""

import contextlib
import functools
import gc
import importlib

gc.disable()

import torch  # noqa: E402


def _import_the_slow_ones():
    for name in (
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.tensor.parallel",
        "lightning.pytorch.cli",
        "pytorch_lightning",
        "shardq8.callbacks",
        "shardq8.parallel.fsdp.engine",
        "torch.utils.serialization",
    ):
        importlib.import_module(name)

    # Not transformers' models: they import torchao, and tests show that we do so when we must.
    for name in ("hydra", "hypothesis.strategies", "psutil", "s3fs", "torch.distributed._tensor"):
        with contextlib.suppress(ImportError):  # `make gpu-check` runs without the dev extra
            importlib.import_module(name)

    # Each Trainer would read every package's metadata again.
    for name in ("lightning.fabric", "lightning_fabric"):
        registry = importlib.import_module(f"{name}.utilities.registry")
        registry.entry_points = functools.cache(registry.entry_points)
        registry.entry_points(group="lightning.pytorch.callbacks_factory")


# If one of them started CUDA, no fork could use a GPU. Counting the GPUs does not start it.
if not torch.cuda.device_count():
    _import_the_slow_ones()
importlib.import_module("tests.ranks")

gc.freeze()  # or each rank's first collections would walk, and so copy, all of that
gc.enable()
