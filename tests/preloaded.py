"""What the server that ranks are forked from has imported."""

import functools
import gc
import importlib

gc.disable()
for name in (
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.tensor.parallel",
    "lightning.pytorch.cli",
    "pytorch_lightning",
    "shardq8.callbacks",
    "tests.ranks",
):
    importlib.import_module(name)

# Each Trainer would read every package's metadata again.
for name in ("lightning.fabric", "lightning_fabric"):
    registry = importlib.import_module(f"{name}.utilities.registry")
    registry.entry_points = functools.cache(registry.entry_points)
    registry.entry_points(group="lightning.pytorch.callbacks_factory")

gc.freeze()  # or each rank's first collections would walk, and so copy, all of that
gc.enable()
