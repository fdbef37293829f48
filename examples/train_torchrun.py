"""A plain training loop that picks up from its last checkpoint after any crash.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/train_torchrun.py

Add --crash-at 25 to see a rank die and the job recover.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from tiny_lm import TinyLM, random_windows, read_text

import shardq8


def connect() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # torchrun's store outlives a restart, so keep the dead processes' addresses apart.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/torchrun/last.ckpt"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--stage", type=int, default=1, choices=(1, 2, 3))
    parser.add_argument("--crash-at", type=int, help="kill a rank at this step, once")
    args = parser.parse_args()
    device = connect()
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    text, module = read_text(None), TinyLM().to(device)
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    model, optimizer = shardq8.shard(module, optimizer, stage=args.stage)

    done = 0
    if args.checkpoint.exists():
        extra = shardq8.load(args.checkpoint, model, optimizer)
        done = extra["step"]
        scheduler.load_state_dict(extra["scheduler"])
        if rank == 0:
            print(f"Resumed after step {done}", flush=True)

    for step in range(done + 1, args.steps + 1):
        if step == args.crash_at and rank == 0 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        loss = model(random_windows(text, 16, 64, seed=step * ranks + rank).to(device))
        loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % args.save_every == 0 or step == args.steps:
            extra = {"step": step, "scheduler": scheduler.state_dict()}
            shardq8.save(args.checkpoint, model, optimizer, layout="sharded", extra=extra)
            if rank == 0:
                print(f"Step {step}: loss {loss.item():.4f}, saved", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
