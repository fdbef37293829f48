"""Trains a language model under Lightning. Run it again with more --epochs, and it resumes."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from tiny_lm import TinyLM, random_windows, read_text
from torch import Tensor
from torch.utils.data import DataLoader

from shardq8 import ShardQ8Strategy
from shardq8.callbacks import QuantizedCheckpoint, StateSizeMonitor


class LanguageModel(lightning.LightningModule):
    """Nothing in this class knows of shardq8."""

    def __init__(self) -> None:
        super().__init__()
        self.model = TinyLM()

    def training_step(self, windows: Tensor) -> Tensor:
        loss = self.model(windows)
        self.log("loss", loss, prog_bar=True)
        self.log("mean_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self) -> None:
        mean = self.trainer.callback_metrics["mean_loss"]
        self.print(f"Steps up to {self.global_step}: mean loss {mean:.3f}")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3, betas=(0.9, 0.99))
        warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
        return [optimizer], [{"scheduler": warmup, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--dir", type=Path, default=Path("runs/lightning"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps-per-epoch", type=int, default=150)
    parser.add_argument("--devices", type=int, default=min(torch.cuda.device_count(), 2) or 2)
    parser.add_argument("--stage", type=int, default=1, choices=(1, 2, 3))
    parser.add_argument("--layout", default="single", choices=("single", "sharded"))
    args = parser.parse_args()
    try:
        text = read_text(args.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for advice in ("does not have many workers", "exists and is not empty", "LeafSpec"):
        warnings.filterwarnings("ignore", f".*{advice}")

    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        strategy=ShardQ8Strategy(stage=args.stage, checkpoint_layout=args.layout),
        callbacks=[QuantizedCheckpoint(args.dir, save_last=True), StateSizeMonitor()],
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        limit_train_batches=args.steps_per_epoch,
        gradient_clip_val=1.0,
        logger=CSVLogger(args.dir, name="logs"),
        log_every_n_steps=min(args.steps_per_epoch, 10),
        enable_model_summary=False,
    )
    windows = random_windows(text, count=100_000, length=64, seed=0)
    last = args.dir / "last.ckpt"
    loader = DataLoader(windows, batch_size=16, shuffle=True)
    trainer.fit(LanguageModel(), loader, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
