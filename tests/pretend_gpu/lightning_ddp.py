"""Mends a race in Lightning's own DDPStrategy, which tests use as their reference.

It builds DDP on a new stream, and nothing waits for the first broadcast of the weights there.
"""

import functools
import sys

import torch

_BUILDERS = {
    "lightning.pytorch": "_setup_model",
    "pytorch_lightning": "_setup_model",
    "lightning.fabric": "setup_module",
    "lightning_fabric": "setup_module",
}


def install():
    """Only where Lightning is imported already, as it is in the ranks of `ranks.run`."""
    for package, name in _BUILDERS.items():
        if module := sys.modules.get(f"{package}.strategies.ddp"):
            setattr(module.DDPStrategy, name, _awaited(getattr(module.DDPStrategy, name)))


def _awaited(build):
    @functools.wraps(build)
    def build_and_wait(strategy, *args, **kwargs):
        model = build(strategy, *args, **kwargs)
        is_ours = any(cls.__module__.startswith("shardq8") for cls in type(strategy).__mro__)
        if strategy.root_device.type == "cuda" and not is_ours:
            torch.cuda.synchronize(strategy.root_device)
        return model

    return build_and_wait
