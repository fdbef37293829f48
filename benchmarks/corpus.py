"""Turns text files into windows of tokens, none of which occurs twice."""

import contextlib
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor

# Packages and tests differ between installations, and the encodings are tables that look alike.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_PARTS_OF_ONE_FILE = 100


class Windows(NamedTuple):
    """Rows of `length + 1` tokens: the inputs, and one more for the last target."""

    train: Tensor
    held_out: Tensor


def _standard_library() -> list[Path]:
    """Copyright the Python Software Foundation, under the PSF licence."""
    root = Path(sysconfig.get_path("stdlib"))
    return [
        path
        for path in root.rglob("*.py")
        if _LEFT_OUT.isdisjoint(path.relative_to(root).parts) and "sysconfigdata" not in path.name
    ]


def _paragraphs_by_file(source: Path | None) -> list[list[str]]:
    if source and not source.is_dir():
        paragraphs = source.read_text("utf-8").split("\n\n")
        count = -(-len(paragraphs) // _PARTS_OF_ONE_FILE)
        return [paragraphs[start : start + count] for start in range(0, len(paragraphs), count)]
    files = []
    for path in sorted(filter(Path.is_file, source.rglob("*")) if source else _standard_library()):
        with contextlib.suppress(UnicodeDecodeError):
            files.append(path.read_text("utf-8").split("\n\n"))
    return files


def read(source: Path | None) -> tuple[list[str], list[str]]:
    """The files to train on, and every tenth file, held out. Each paragraph is kept only once."""
    seen, files = {""}, []
    for paragraphs in _paragraphs_by_file(source):
        if new := [each for each in dict.fromkeys(paragraphs) if each not in seen]:
            seen.update(new)
            files.append("\n\n".join(new) + "\n\n")
    if len(files) < 2:
        raise ValueError("The text needs two different UTF-8 files, or one with two paragraphs.")
    return [text for index, text in enumerate(files) if index % 10], files[::10]


def _fit_tokenizer(files: list[str], vocabulary: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(files, trainer)
    if (found := tokenizer.get_vocab_size()) != vocabulary:
        raise ValueError(f"This text gives a vocabulary of {found} tokens, not {vocabulary}.")
    return tokenizer


def _cut(files: list[str], tokenizer: Tokenizer, length: int) -> Tensor:
    tokens = torch.cat([torch.tensor(tokenizer.encode(f).ids, dtype=torch.int32) for f in files])
    count = len(tokens) // (length + 1)
    return tokens[: count * (length + 1)].view(count, length + 1)


def windows(source: Path | None, vocabulary: int, length: int) -> Windows:
    """Windows do not overlap, and the byte-level BPE vocabulary comes from the training files."""
    files = read(source)
    tokenizer = _fit_tokenizer(files[0], vocabulary)
    seen: set[bytes] = set()

    def unseen(rows: Tensor) -> Tensor:
        # Different paragraphs can still share a window's worth of tokens.
        new = {key: i for i, row in enumerate(rows.numpy()) if (key := row.tobytes()) not in seen}
        seen.update(new)
        return rows[list(new.values())]

    return Windows(*(unseen(_cut(part, tokenizer, length)) for part in files))


def batches(rows: Tensor, count: int, size: int, seed: int) -> Tensor:
    """`count` batches of `size` rows, drawn without replacement."""
    if count * size > len(rows):
        raise ValueError(
            f"{count} batches of {size} need {count * size} windows, and the text has {len(rows)}. "
            "The run would repeat its text. Shorten it, or give more with --text."
        )
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return rows[order[: count * size].view(count, size)]
