// The rounding of 16-bit weights. The specification is shardq8/codecs/rounding.py.
#pragma once

namespace sq {

constexpr u32 kWeightIndexStride = 0x91E10DA5u;
constexpr u32 kHalfway = 0x80000000u;  // as noise, it rounds to nearest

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

// 2^-16 of the spacing of Weight at `weight`, with its sign.
template <class Weight>
SQ_FN F correction_unit(F weight) {
  constexpr bool kBrain = kSame<Weight, bf16>;
  constexpr u32 kLowest = (kBrain ? 27u : 113u) << 23, kPlaces = (kBrain ? 23u : 26u) << 23;
  const U binade = min(max(bits(weight) & kInfinityBits, splat(kLowest)), splat(254u << 23));
  return from_bits((binade - kPlaces) | (bits(weight) & kSignBit));
}

template <class Weight>
SQ_FN F corrected(F weight, I correction) {
  return moved(weight, to_float(correction), correction_unit<Weight>(weight));
}

template <class Weight>
SQ_FN I correction(F weight, F exact) {
  const F inverse_unit = from_bits(0x7F000000u - bits(correction_unit<Weight>(weight)));
  const F units = (exact - weight) * inverse_unit;
  return min(nearest(abs(units) <= 32768.0f ? units : splat(0.0f)), splat(32767));
}

}  // namespace sq
