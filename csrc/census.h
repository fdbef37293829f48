// What a step must know of all gradients before it starts, as integers, whose sums do not depend
// on order. The specification is shardq8/kernels/census.py.
#pragma once

namespace sq {

constexpr int kDigits = 24;  // of a sum of squares, in base 2^24

struct Norms {
  u64 weight[kDigits], direction[kDigits];
};

struct Census {
  u64 nonfinite;  // not zero if any gradient is not finite
  // The norms of each parameter follow.
  SQ_FN Norms& norms(i64 parameter) { return reinterpret_cast<Norms*>(&nonfinite + 1)[parameter]; }
};

SQ_FN auto is_finite(F x) { return bits(abs(x)) < kInfinityBits; }

// Adds the three highest digits of a block's squares to `digits`. No lower digit can be among the
// three highest of the whole parameter, so it does not matter where blocks are cut.
template <int kValues, class Digits>
SQ_FN void tally_squares(F (&values)[kValues], Digits& digits) {
  U largest = splat(0u);
  SQ_UNROLL_VALUES
  for (int j = 0; j < kValues; ++j) {
    values[j] = is_finite(values[j]) ? abs(values[j]) : splat(0.0f);
    largest = max(largest, bits(values[j]));
  }
  const u32 lowest = (Digits::largest(largest) >> 23) / 12;
  const float scale = from_bits((254 - 12 * lowest) << 23);
  U sums[3] = {};
  SQ_UNROLL_VALUES
  for (int j = 0; j < kValues; ++j) {
    F rest = (values[j] * scale) * (values[j] * scale);
    SQ_UNROLL
    for (int place = 2; place >= 0; --place) {
      const I digit = truncate(rest);
      sums[place] += as_unsigned(digit);
      rest = (rest - to_float(digit)) * 0x1p24f;
    }
  }
  SQ_UNROLL
  for (int place = 0; place < 3; ++place) digits.add(lowest + place, sums[place]);
}

SQ_FN double norm_of(const u64 (&digits)[kDigits]) {
  int top = kDigits - 1;
  while (top > 2 && !digits[top]) --top;
  const double sum =
      double(digits[top]) + (double(digits[top - 1]) + double(digits[top - 2]) * 0x1p-24) * 0x1p-24;
  return ::ldexp(::sqrt(sum), 12 * (top - 2) - 127);
}

}  // namespace sq
