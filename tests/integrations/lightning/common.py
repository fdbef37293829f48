import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from tests import ranks
from tests.models import mlp

both_stages = pytest.mark.parametrize("stage", [1, 2])


class Steps:
    """An ordinary module, apart from the Lightning class that it is mixed with."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = mlp(64, 70, 70, 64).cpu()

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch):
        return (self(batch) - batch).float().square().mean()

    def validation_step(self, batch):
        self.log("loss", (self(batch) - batch).square().mean(), sync_dist=True)

    test_step = validation_step

    def adamw(self, params):
        # With a large eps Adam's update depends on the gradient's scale, so a wrong one shows.
        return torch.optim.AdamW(params, lr=0.05, eps=0.01)

    def configure_optimizers(self):
        return self.adamw(self.parameters())


class Plain(Steps, pl.LightningModule):
    pass


class Scheduled(Plain):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(70, 70)
        self.again.weight = self.net[2].weight
        self.net.insert(3, self.again)

    def configure_optimizers(self):
        matrices = [param for param in self.parameters() if param.dim() > 1]
        vectors = [param for param in self.parameters() if param.dim() == 1]
        optimizer = self.adamw([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}])
        schedulers = torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(optimizer), schedulers.CosineAnnealingLR(optimizer, 10)]
        scheduler = schedulers.SequentialLR(optimizer, parts, [3])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def data(size=2):
    """Four steps an epoch, on the same samples whatever the number of ranks."""
    samples = torch.randn(48, 64, generator=torch.Generator().manual_seed(1))
    rank = dist.get_rank() if dist.is_initialized() and size > 1 else 0
    return DataLoader(samples[rank::size], batch_size=12 // size)


def loss_scaling():
    """On a CPU, precision="16-mixed" would become bf16."""
    return MixedPrecision("16-mixed", ranks.device().type)


def trainer(strategy, devices=2, package=pl, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(c, package.callbacks.Checkpoint) for c in options.get("callbacks", ()))
    defaults = {
        "max_epochs": 2,
        "enable_checkpointing": saves,
        "num_sanity_val_steps": 0,
        "limit_val_batches": 1,
        **quiet,
    }
    defaults["use_distributed_sampler"] = False
    return package.Trainer(
        devices=devices,
        strategy=strategy,
        **{"accelerator": ranks.device().type} | defaults | options,
    )


def fit(module, strategy, devices=2, ckpt_path=None, **options):
    fitted = trainer(strategy, devices, **options)
    fitted.fit(module, data(devices), data(devices), ckpt_path=ckpt_path)
    return fitted
