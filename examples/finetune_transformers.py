"""Fine-tunes distilgpt2 with transformers' Trainer. Run it again with more --steps, and it resumes.

torchrun --standalone --nproc-per-node 2 examples/finetune_transformers.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import shardq8
import shardq8.transformers

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/transformers"))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128, help="tokens per sample")
    parser.add_argument("--stage", type=int, default=2, choices=(1, 2))
    args = parser.parse_args()

    text = "\n".join(topics.values())[:100_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    rows = tokens.unfold(0, args.length, args.length)
    settings = TrainingArguments(
        output_dir=str(args.dir),
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=5e-5,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        settings,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    shardq8.transformers.shard(trainer, stage=args.stage)
    trainer.train(resume_from_checkpoint=any(args.dir.glob("*checkpoint-*/trainer_state.json")))
    if trainer.is_world_process_zero():
        size = shardq8.state_size(trainer.optimizer)
        ours, usual = size.bytes / 1e6, size.fp32_bytes / 1e6
        print(f"State on this rank: {ours:.0f} MB, against {usual:.0f} MB in fp32")


if __name__ == "__main__":
    main()
