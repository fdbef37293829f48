// The lattice format. The specification is shardq8/codecs/lattice.py.
//
// An unsigned slot stores its square root on a lattice of float bit patterns. A signed slot
// stores its ratio to such a root, if it has one: linearly where that is bounded, and otherwise on
// a lattice of its own. All round with the same low-discrepancy dither.
#pragma once

#include "rules/base.h"

namespace sq {

struct Lattice {
  static constexpr int kBlock = 128;
  using Value = u8;
  using Scale = u16;
  static constexpr bool kScaled = true;
  static constexpr bool kPacked = false;
  static SQ_FN constexpr Value zero(bool) { return 0; }

  static constexpr float kFloor = 0x1p-60f;
  static constexpr u32 kFloorBits = (127u - 60) << 23;
  static constexpr u32 kIndexStride = 0xC13FA9A9u;
  static constexpr u32 kFinest = 8, kCoarsest = 20;
  // In a grid of roots this shift stands for a step of 3 << 18, between the two coarsest.
  static constexpr u32 kBetween = 21, kBetweenStep = 3u << 18;

  // Code c > 0 stands for the float whose bits are low + (c - 1) * step().
  struct Grid {
    u32 low, shift;

    static SQ_FN Grid unpack(u16 header) {
      return {u32(header >> 4) << 19, (header & 15u) + kFinest};
    }
    SQ_FN u16 pack() const { return u16((low >> 19) << 4 | (shift - kFinest)); }
    SQ_FN u32 step() const { return shift == kBetween ? kBetweenStep : 1u << shift; }

    // The finest grid that spans [least, most]; failing that, the coarsest that reaches `most`.
    static SQ_FN Grid covering(u32 least, u32 most) {
      const u32 low = least >> 19 << 19;
      const u32 shift = bit_length((max(most - low, 1u) - 1) / 254 | (1u << (kFinest - 1)));
      if (shift < kCoarsest) return {low, shift};
      const u32 between = least / (2 * kBetweenStep) * (2 * kBetweenStep);
      if (most - between <= 254 * kBetweenStep) return {between, kBetween};
      const u32 top = (most + (1u << kCoarsest) - 1) >> kCoarsest;
      return {max(low >> kCoarsest, top - 254) << kCoarsest, kCoarsest};
    }

    // For signed values, of which code c stands for float(low + (|c| << shift)) - float(low).
    // `exponents` holds their sum in its low half, and how many are not zero in its high half.
    static SQ_FN Grid around(u32 exponents, u32 most) {
      const u32 count = max(exponents >> 16, 1u), top = most >> 23;
      const u32 mean = ((exponents & 0xFFFFu) + count / 2) / count;
      const u32 low = min(max(max(mean + 1, 27u), max(top, 125u) - 125), 253u) << 23;
      const u32 span = bits(from_bits(most) + from_bits(low)) - low;
      return {low, bit_length((max(span, 1u) - 1) / 127 | (1u << (kFinest - 1)))};
    }
  };

  template <class Rule, class Block>
  class State {
    static constexpr int kSlots = Rule::kSlots;

   public:
    SQ_FN explicit State(const Block& block) {
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Rule::is_signed(slot)) {
          block.open(slot, ratio_codes_[slot]);
        } else {
          block.open(slot, root_codes_[slot]);
        }
        const u16 header = block.scale(slot);
        unit_[slot] = from_bits(u32(header) << 16) * (1.0f / 127);
        grid_[slot] = Grid::unpack(header);
        exponents_[slot] = splat(0u);
        largest_[slot] = splat(0u);
        least_[slot] = splat(~0u);
      }
    }

    SQ_FN void decode(int j, F* state) const {
      F roots[kSlots];
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Rule::is_signed(slot)) continue;
        const Grid grid = grid_[slot];
        const U code = as_unsigned(root_codes_[slot].get(j));
        const U point = code * grid.step() + (grid.low - grid.step());
        roots[slot] = from_bits(code == 0u ? splat(kFloorBits) : point);
        state[slot] = roots[slot] * roots[slot];
      }
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!Rule::is_signed(slot)) continue;
        const I code = ratio_codes_[slot].get(j);
        if (Rule::is_bounded(slot)) {
          state[slot] = to_float(code) * unit_[slot];
        } else {
          const Grid grid = grid_[slot];
          const U point = shift_left(as_unsigned(max(code, -code)), grid.shift) + grid.low;
          const F magnitude = from_bits(point) - from_bits(grid.low);
          state[slot] = from_bits(bits(magnitude) | (as_unsigned(code) & kSignBit));
        }
        if (Rule::relative_to(slot) >= 0) state[slot] *= roots[Rule::relative_to(slot)];
      }
    }

    SQ_FN void keep(int j, const F* state) {
      const auto sound = is_sound<Rule>(state);
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Rule::is_signed(slot)) continue;
        // The rule took the same root, so the compiler takes it once.
        const F floored = max(root(state[slot]), splat(kFloor));
        kept_[slot][j] = sound ? floored : splat(kFloor);
        largest_[slot] = max(largest_[slot], bits(kept_[slot][j]));
        // The subtraction wraps the floor itself around, out of the minimum's way.
        least_[slot] = min(least_[slot], bits(kept_[slot][j]) - (kFloorBits + 1));
      }
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!Rule::is_signed(slot)) continue;
        F ratio = state[slot];
        if (Rule::relative_to(slot) >= 0) ratio = divide(ratio, kept_[Rule::relative_to(slot)][j]);
        ratio = sound ? ratio : splat(0.0f);
        if (!Rule::is_bounded(slot)) {
          ratio = min(max(ratio, splat(-kLargestState)), splat(kLargestState));
          const U exponent = bits(abs(ratio)) >> 23;
          exponents_[slot] += exponent + (min(exponent, splat(1u)) << 16);
        }
        kept_[slot][j] = ratio;
        largest_[slot] = max(largest_[slot], bits(abs(ratio)));
      }
    }

    SQ_FN void choose_scale(const Block& block, int slot, u32) {
      const u32 most = block.largest(largest_[slot]);
      if (Rule::is_bounded(slot)) {
        const u32 scale = (max(most, bits(1e-30f)) + 0xFFFFu) >> 16;
        block.set_scale(slot, u16(scale));
        to_fixed_[slot] = divide(127.0f * 65536, from_bits(scale << 16));
        return;
      }
      // A block with nothing above the floor wraps back to the floor, which is `most` as well.
      grid_[slot] = Rule::is_signed(slot)
                        ? Grid::around(block.total(exponents_[slot]), most)
                        : Grid::covering(block.least(least_[slot]) + (kFloorBits + 1), most);
      block.set_scale(slot, grid_[slot].pack());
    }

    SQ_FN void encode(const Block& block, int slot, int j, u32 phase) {
      const F value = kept_[slot][j];
      const U noise = block.noise(j, kIndexStride, phase);
      if (Rule::is_bounded(slot)) {
        const I fixed = nearest(value * to_fixed_[slot]);
        ratio_codes_[slot].set(j, (fixed + as_signed(noise >> 16)) >> 16);
      } else if (Rule::is_signed(slot)) {
        ratio_codes_[slot].set(j, encode_unbounded(value, grid_[slot], noise));
      } else {
        root_codes_[slot].set(j, encode_root(value, grid_[slot], noise));
      }
    }

    SQ_FN void flush(int slot) {
      Rule::is_signed(slot) ? ratio_codes_[slot].flush() : root_codes_[slot].flush();
    }

   private:
    static SQ_FN I encode_root(F value, Grid grid, U noise) {
      const bool is_between = grid.shift == kBetween;
      const u32 shift = is_between ? 18 : grid.shift;
      const U point = bits(value), dither = shift_right(noise, 32 - shift);
      const U offset = max(point, splat(grid.low)) - (grid.low - grid.step());
      U code = shift_right(offset + dither, shift);
      if (__builtin_expect(is_between, false))
        code = ((offset + dither * 3u) >> 18) * 21846u >> 16;  // divides by 3
      return as_signed(point == kFloorBits ? splat(0u) : code);
    }

    static SQ_FN I encode_unbounded(F value, Grid grid, U noise) {
      const U point = bits(abs(value) + from_bits(grid.low));
      const U dither = shift_right(noise, 32 - grid.shift);
      // Mirrored below zero, so that the same noise always rounds upwards.
      const U offset = value < 0.0f ? grid.low - point : point - grid.low;
      return as_signed(shift_right(offset + dither + (128u << grid.shift), grid.shift)) - 128;
    }

    // A slot uses only some of these, and the compiler drops the others.
    typename Block::template Column<i8> ratio_codes_[kSlots];
    typename Block::template Column<u8> root_codes_[kSlots];
    float unit_[kSlots], to_fixed_[kSlots];
    Grid grid_[kSlots];  // the old one until `choose_scale`

    U largest_[kSlots], least_[kSlots], exponents_[kSlots];
    F kept_[kSlots][Block::kValues];
  };
};

}  // namespace sq
