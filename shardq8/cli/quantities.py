"""Values as people write them: 7B parameters, 24GB of memory, bfloat16 weights."""

import re
from fractions import Fraction

_QUANTITY = re.compile(r"(\d+(?:[_,]\d{3})*(?:\.\d+)?(?:e\+?\d{1,2})?) ?([a-z]*)", re.ASCII)
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_COUNTS |= {"bn": 10**9, "million": 10**6, "billion": 10**9}
_BYTES = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_BYTES |= {f"{unit}b": size for unit, size in _BYTES.items()}
_DTYPES = {
    "fp32": ("f32", "float32", "float", "32", "32-true"),
    "bf16": ("bfloat16", "bf16-true"),
    "fp16": ("f16", "float16", "half", "16-true"),
    "bf16-mixed": ("bfloat16-mixed",),
    "16-mixed": ("fp16-mixed", "float16-mixed"),
}


def _read(text: str, units: dict[str, int]) -> Fraction | None:
    found = _QUANTITY.fullmatch(text.strip().lower())
    if found is None or found[2] not in units:
        return None
    return Fraction(found[1].replace(",", "")) * units[found[2]]


def parameter_count(text: str) -> int | None:
    """Reads a count like 7B. It returns None for any other text, which may be a path."""
    count = _read(text, _COUNTS)
    if count is not None and (count.denominator != 1 or not 0 < count < 2**63):
        raise ValueError(f"A model cannot have {text} parameters. Write a count like 7B or 350M.")
    return None if count is None else int(count)


def memory_bytes(text: str, flag: str) -> int:
    size = _read(text, _BYTES)
    if size is None or not 1 <= size < 2**63:
        raise ValueError(f"{flag} takes a size with its unit, like 24GB or 80GiB, not {text!r}.")
    return int(size)


def dtype_name(text: str) -> str:
    """Gives our spelling, or the text itself if it is none that we know."""
    spelled = text.strip().lower().removeprefix("torch.")
    return next((ours for ours, others in _DTYPES.items() if spelled in (ours, *others)), text)
