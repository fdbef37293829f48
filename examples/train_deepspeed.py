"""DeepSpeed's ZeRO with 8-bit state. Run it again with more --steps, and it resumes.

torchrun --standalone --nproc-per-node 2 examples/train_deepspeed.py --stage 3
"""

import argparse
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from shutdown import disconnect
from tiny_lm import TinyLM, random_windows, read_text

import shardq8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/deepspeed"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--stage", type=int, default=2, choices=(1, 2, 3))
    args = parser.parse_args()
    if not torch.cuda.is_available():  # this op for CPUs takes minutes to build, and gloo will do
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    torch.manual_seed(0)
    text, model = read_text(None), TinyLM()
    # ZeRO joins each group into one flat tensor, so small parameters need a group to stay fp32.
    # Under deepspeed.zero.Init, numel() is 0 and ds_numel has the size.
    sizes = {param: getattr(param, "ds_numel", param.numel()) for param in model.parameters()}
    large = [param for param, size in sizes.items() if size >= 4096]
    small = [param for param, size in sizes.items() if size < 4096]
    optimizer = shardq8.AdamW8bit([{"params": large}, {"params": small, "codec": "fp32"}], lr=1e-3)
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1_000_000},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if (args.dir / "latest").exists():
        engine.load_checkpoint(args.dir)

    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in range(engine.global_steps + 1, args.steps + 1):
        loss = engine(random_windows(text, 16, 64, seed=step * ranks + rank).to(engine.device))
        engine.backward(loss)
        engine.step()
        if rank == 0:
            print(f"Step {step}: loss {loss.item():.4f}", flush=True)
    engine.save_checkpoint(args.dir)
    disconnect()


if __name__ == "__main__":
    main()
