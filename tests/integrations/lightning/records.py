"""A module that records the samples that it trains on, and short ways to train it."""

import re
import warnings

import torch.distributed as dist

from shardq8 import ShardQ8Strategy
from tests.integrations.lightning.common import Plain, trainer


class Records(Plain):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, numbers):
        self.seen.append((self.current_epoch, numbers.view(-1).tolist()))
        return super().training_step(numbers.view(-1, 1).expand(-1, 64) / 100)


def train_on(loader, steps, save_to=None, resume=None, module=None, **options):
    module, size = module or Records(), dist.get_world_size() if dist.is_initialized() else 1
    options = {"max_epochs": 2, "use_distributed_sampler": True} | options
    fitted = trainer(ShardQ8Strategy(), size, max_steps=steps, **options)
    fitted.fit(module, loader, ckpt_path=resume)
    if save_to:
        fitted.save_checkpoint(save_to)
    return module.seen


def with_warnings(train):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = train()
    texts = [str(each.message) for each in caught]
    return seen, [text for text in texts if re.search("cannot go on|not resumable", text)]
