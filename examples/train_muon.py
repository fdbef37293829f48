"""Muon for the hidden matrices, and AdamW for the rest. Both get sharded 8-bit state.

    torchrun --standalone --nproc-per-node 2 examples/train_muon.py

Run it again with more --steps, on any number of ranks, to resume.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from tiny_lm import TinyLM, random_windows, read_text

import shardq8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/muon/last.ckpt"))
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    text, module = read_text(None), TinyLM(width=64, depth=2).to(device)
    hidden = {param: None for param in module.blocks.parameters() if param.dim() == 2}
    optimizers = [
        torch.optim.Muon(list(hidden), lr=3e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([param for param in module.parameters() if param not in hidden], lr=3e-3),
    ]
    model, _ = shardq8.shard(module, optimizers, stage=2)
    done = shardq8.load(args.checkpoint, model, optimizers) if args.checkpoint.exists() else 0

    for step in range(done + 1, args.steps + 1):
        loss = model(random_windows(text, 16, 64, seed=step * ranks + rank).to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:
            print(f"Step {step}: loss {loss.item():.4f}", flush=True)
    shardq8.save(args.checkpoint, model, optimizers, extra=max(done, args.steps))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
