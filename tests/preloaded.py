"""What the server that ranks are forked from has imported."""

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

gc.freeze()  # or each rank's first collections would walk, and so copy, all of that
gc.enable()
