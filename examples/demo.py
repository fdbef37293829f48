"""Trains on two ranks, stops, and resumes from the quantized checkpoint in new processes.

Other arguments, such as --text FILE, go to train_lightning.py.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def run(title: str, *arguments: object) -> None:
    print(f"\n=== {title}\n", flush=True)
    if status := subprocess.run([sys.executable, *map(str, arguments)], check=False).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a file to learn from")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the run")
    args, others = parser.parse_known_args()
    args.runs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("demo-%Y%m%d-%H%M-"), dir=args.runs))
    train = [Path(__file__).with_name("train_lightning.py"), f"--dir={folder}", *others]
    train += [f"--text={args.text}"] if args.text else []

    run("Train for two epochs, and stop", *train, "--epochs=2")
    run("Look at the checkpoint", "-m", "shardq8", "inspect", folder / "last.ckpt")
    run("Resume from it, and finish", *train, "--epochs=4")
    print(f"\nDone. The checkpoints and logs are in {folder}")


if __name__ == "__main__":
    main()
