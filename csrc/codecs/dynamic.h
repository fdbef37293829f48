// The paper's block-wise dynamic format. The specification is shardq8/codecs/dynamic.py.
//
// The code book is never stored. Number its magnitudes n = 0, 1, 2, ...: the float n + 1/2 then
// has the decade in its exponent and the place within the decade in its mantissa. Each direction
// costs a few operations and look-ups in 8-entry tables, which a CPU does in one permute.
#pragma once

#include "rules/base.h"

namespace sq {
namespace book {

// Decade d = 0..6 has 2^d bins, or twice that if unsigned. "Decade" 7 holds only the value 1.
SQ_FN constexpr double unit(int decade) { return decade == 7 ? 1 : unit(decade + 1) / 10; }

SQ_FN constexpr float lowest_input(int decade, int bins) {
  const double first = decade == 7 ? 1 : unit(decade) * (1 + 4.5 / (bins << decade));
  const double below = decade == 0 ? 0 : unit(decade) * (1 - 0.9 / (bins << decade));
  return float((first + below) / 2);
}

#define SQ_BY_DECADE(f) {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}
#define SQ_UNIT(d) float(unit(d))
#define SQ_SLOPE(d) float(1 / (9 * unit(d)))
#define SQ_SIGNED_EDGE(d) lowest_input(d, 1)
#define SQ_UNSIGNED_EDGE(d) lowest_input(d, 2)
SQ_TABLE kUnits[8] = SQ_BY_DECADE(SQ_UNIT);
SQ_TABLE kSlopes[8] = SQ_BY_DECADE(SQ_SLOPE);
SQ_TABLE kSignedEdges[8] = SQ_BY_DECADE(SQ_SIGNED_EDGE);
SQ_TABLE kUnsignedEdges[8] = SQ_BY_DECADE(SQ_UNSIGNED_EDGE);

constexpr u32 kOneBits = 0x3F800000u;
constexpr int kSignedZero = 127;

SQ_FN F decode(I code, bool is_signed) {
  const I offset = is_signed ? code - kSignedZero : code;
  const U place = bits(is_signed ? to_float(max(offset, -offset)) + 0.5f : to_float(offset) + 1.5f);
  const I decade = as_signed(place >> 23) + (is_signed ? 1 : 0);  // mod 8
  const F mantissa = from_bits((place & 0x7FFFFFu) | kOneBits);
  const F magnitude = min(look_up(kUnits, decade) * fma(mantissa, 9.0f, -8.0f), splat(1.0f));
  const F value = offset != 0 ? magnitude : splat(0.0f);
  return is_signed ? from_bits(bits(value) | (as_unsigned(offset) & kSignBit)) : value;
}

// The code nearest to value * inverse_scale, which lies in [-1, 1].
SQ_FN I encode(F value, float inverse_scale, bool is_signed) {
  const F x = (is_signed ? abs(value) : value) * inverse_scale;
  // A float's bits are roughly its logarithm: enough to name the nearest edge between decades.
  const F decades = fma(to_float(as_signed(bits(x))), 0.30103f / (1 << 23), 7.35f - 127 * 0.30103f);
  const I edge = truncate(max(decades, splat(0.0f)));
  const I decade = x < look_up(is_signed ? kSignedEdges : kUnsignedEdges, edge) ? edge - 1 : edge;
  const F mantissa = fma(x, look_up(kSlopes, decade), 8.0f / 9);
  const U clamped = bits(min(max(mantissa, splat(1.0f)), splat(0x1.fffffep0f)));
  const I n = truncate(from_bits(clamped + (as_unsigned(is_signed ? decade : decade + 1) << 23)));
  if (is_signed) return value < 0.0f ? max(kSignedZero - n, splat(0)) : kSignedZero + n;
  // A second moment rounded to zero would leave eps alone to divide the first.
  return value > 0.0f ? max(n - 1, splat(1)) : splat(0);
}

}  // namespace book

struct Dynamic {
  static constexpr int kBlock = 256;
  using Value = u8;
  using Scale = float;
  static constexpr bool kScaled = true;
  static constexpr bool kPacked = false;
  static SQ_FN constexpr Value zero(bool is_signed) { return is_signed ? book::kSignedZero : 0; }

  template <class Rule, class Block>
  class State {
    static constexpr int kSlots = Rule::kSlots;

   public:
    SQ_FN explicit State(const Block& block) {
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        block.open(slot, codes_[slot]);
        scale_[slot] = block.scale(slot);
        largest_[slot] = splat(0u);
      }
    }

    SQ_FN void decode(int j, F* state) const {
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot)
        state[slot] = book::decode(codes_[slot].get(j), Rule::is_signed(slot)) * scale_[slot];
    }

    SQ_FN void keep(int j, const F* state) {
      const auto sound = is_sound<Rule>(state);
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        kept_[slot][j] = sound ? state[slot] : splat(0.0f);
        largest_[slot] = max(largest_[slot], bits(abs(kept_[slot][j])));
      }
    }

    SQ_FN void choose_scale(const Block& block, int slot, u32) {
      const float scale = from_bits(block.largest(largest_[slot]));
      inverse_[slot] = divide(1.0f, max(scale, 0x1p-126f));
      block.set_scale(slot, scale);
    }

    SQ_FN void encode(const Block&, int slot, int j, u32) {
      codes_[slot].set(j, book::encode(kept_[slot][j], inverse_[slot], Rule::is_signed(slot)));
    }

    SQ_FN void flush(int slot) { codes_[slot].flush(); }

   private:
    typename Block::template Column<u8> codes_[kSlots];
    float scale_[kSlots], inverse_[kSlots];
    U largest_[kSlots];
    F kept_[kSlots][Block::kValues];
  };
};

}  // namespace sq
