"""State formats as pure torch functions: the specification that the kernels are held to."""

from shardq8.codecs.base import CORRECTION, Codec, Field
from shardq8.codecs.dynamic import Dynamic
from shardq8.codecs.fp32 import Fp32
from shardq8.codecs.lattice import Lattice
from shardq8.codecs.lattice4 import Lattice4
from shardq8.rules import Rule

CODECS: dict[str, Codec] = {
    codec.name: codec for codec in (Lattice(), Dynamic(), Fp32(), Lattice4())
}
FP32 = CODECS["fp32"]


def codec_named(name: object) -> Codec:
    if not isinstance(name, str) or name not in CODECS:
        raise ValueError(f"Unknown codec {name!r}. Choose one of {', '.join(map(repr, CODECS))}.")
    return CODECS[name]


def codecs_for(rule: Rule) -> list[Codec]:
    return [codec for codec in CODECS.values() if codec.suits(rule)]


def require_suited(codec: Codec, rule: Rule, rule_name: str) -> None:
    if not codec.suits(rule):
        name = f"{rule_name} with amsgrad" if getattr(rule, "amsgrad", False) else rule_name
        raise ValueError(
            f"codec={codec.name!r} is only for {codec.only_for}, and this optimizer's rule is "
            f"{name}. Use codec='lattice' for it."
        )


__all__ = [
    "CODECS",
    "CORRECTION",
    "FP32",
    "Codec",
    "Field",
    "codec_named",
    "codecs_for",
    "require_suited",
]
