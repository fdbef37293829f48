"""State formats as pure torch functions: the specification that the kernels are held to."""

from shardq8.codecs.base import CORRECTION, Codec, Field
from shardq8.codecs.dynamic import Dynamic
from shardq8.codecs.fp32 import Fp32
from shardq8.codecs.lattice import Lattice

CODECS: dict[str, Codec] = {codec.name: codec for codec in (Lattice(), Dynamic(), Fp32())}
FP32 = CODECS["fp32"]


def codec_named(name: object) -> Codec:
    if not isinstance(name, str) or name not in CODECS:
        raise ValueError(f"Unknown codec {name!r}. Choose one of {', '.join(map(repr, CODECS))}.")
    return CODECS[name]


__all__ = ["CODECS", "CORRECTION", "FP32", "Codec", "Field", "codec_named"]
