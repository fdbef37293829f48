"""FSDP2 under Lightning's ModelParallelStrategy, on two GPUs or two CPU processes."""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from tiny_lm import TinyLM, random_windows, read_text
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import shardq8


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = TinyLM()

    def configure_model(self) -> None:
        for part in (*self.model.blocks, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return shardq8.AdamW8bit(self.parameters(), lr=1e-3)

    def training_step(self, windows: Tensor) -> Tensor:
        loss = self.model(windows)
        self.print(f"Step {self.global_step + 1}: loss {loss.item():.4f}")
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/model_parallel"))
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        accelerator="cuda" if torch.cuda.device_count() >= 2 else "cpu",
        devices=2,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        default_root_dir=args.dir,
        logger=False,
        enable_progress_bar=False,
    )
    windows = random_windows(read_text(None), count=10_000, length=64, seed=0)
    trainer.fit(LanguageModel(), DataLoader(windows, batch_size=16))


if __name__ == "__main__":
    main()
