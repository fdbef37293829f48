// Stochastic rounding of 16-bit weights. The specification is shardq8/codecs/rounding.py.
#pragma once

namespace sq {

constexpr u32 kWeightIndexStride = 0x91E10DA5u;

// One of the two neighbours of x in Weight, as a float, with the odds that make the mean x.
template <class Weight>
SQ_FN F round_stochastically(F x, U noise) {
  F rounded;
  if constexpr (kSame<Weight, bf16>) {
    rounded = from_bits((bits(x) + (noise >> 16)) & 0xFFFF0000u);
  } else {
    // fp16's subnormals are spaced like its lowest binade, so they are rounded up there.
    const F lift = abs(x) < 0x1p-14f ? splat(0x1p-14f) : splat(0.0f);
    const F magnitude = from_bits((bits(abs(x) + lift) + (noise >> 19)) & 0xFFFFE000u) - lift;
    rounded = from_bits(bits(magnitude) | (bits(x) & kSignBit));
  }
  return x == x ? rounded : x;  // noise could carry a NaN's bits into a number
}

}  // namespace sq
