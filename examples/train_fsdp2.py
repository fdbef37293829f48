"""FSDP2 with torch.distributed.checkpoint. Run it again with more --steps, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp2.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from shutdown import disconnect
from tiny_lm import TinyLM, random_windows, read_text
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardq8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/fsdp2"))
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    ranks = int(os.environ["WORLD_SIZE"])
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh, rank = init_device_mesh("cuda" if has_gpus else "cpu", (ranks,)), dist.get_rank()

    torch.manual_seed(0)
    text, model = read_text(None), TinyLM()
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = shardq8.AdamW8bit(model.parameters(), lr=1e-3)

    def checkpoint(step: int) -> dict:
        weights, state = get_state_dict(model, optimizer)
        return {"model": weights, "optim": state, "step": step}

    saved = checkpoint(0)
    if (args.dir / ".metadata").exists():
        dcp.load(saved, checkpoint_id=args.dir)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"]
        )
    done = saved["step"]
    del saved  # it holds a copy of the state

    for step in range(done + 1, args.steps + 1):
        loss = model(random_windows(text, 16, 64, seed=step * ranks + rank).to(mesh.device_type))
        loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"Step {step}: loss {loss.item():.4f}", flush=True)
    dcp.save(checkpoint(max(done, args.steps)), checkpoint_id=args.dir)
    disconnect()


if __name__ == "__main__":
    main()
