"""Fine-tunes a Hugging Face model at stage 3, and writes a folder that from_pretrained reads.

Stop it with SIGTERM. Run it again, on any number of --devices, and it resumes.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import shardq8


class FineTuner(lightning.LightningModule):
    """Nothing in this class knows of shardq8."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


class PrintSample(lightning.Callback):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, every: int, length: int) -> None:
        self.tokenizer, self.every, self.length = tokenizer, every, length

    def on_train_batch_end(self, trainer: lightning.Trainer, module: FineTuner, *_: object) -> None:
        if trainer.global_step % self.every:
            return
        prompt = self.tokenizer("A generator is", return_tensors="pt").to(module.device)
        module.eval()
        # Every rank generates, since each holds some rows of every weight.
        tokens = module.model.generate(**prompt, max_new_tokens=self.length, do_sample=False)
        module.train()
        module.print(f"Step {trainer.global_step}: {self.tokenizer.decode(tokens[0])!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--dir", type=Path, default=Path("runs/pretrained"))
    parser.add_argument("--devices", type=int, default=min(torch.cuda.device_count(), 2) or 2)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=64, help="tokens per training sample")
    parser.add_argument("--sample-every", type=int, default=10, help="in steps")
    parser.add_argument("--sample-length", type=int, default=12, help="tokens to generate")
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = "\n".join(topics.values())[:100_000]  # from Python's language reference
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    loader = DataLoader(tokens.unfold(0, args.length, args.length), batch_size=2, shuffle=True)

    strategy = shardq8.ShardQ8Strategy(
        stage=3, checkpoint_layout="sharded", activation_checkpointing=True
    )
    trainer = lightning.Trainer(
        strategy=strategy,
        callbacks=[
            ModelCheckpoint(args.dir, save_last=True, save_top_k=0),
            PrintSample(tokenizer, args.sample_every, args.sample_length),
        ],
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=args.devices,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        logger=False,
    )
    module, last = FineTuner(args.model), args.dir / "last.ckpt"
    trainer.fit(module, loader, ckpt_path=last if last.exists() else None)

    shardq8.save(args.dir / "model", module.model, layout="safetensors")
    if trainer.is_global_zero:
        tokenizer.save_pretrained(args.dir / "model")
        print(f"Wrote {args.dir / 'model'}")


if __name__ == "__main__":
    main()
