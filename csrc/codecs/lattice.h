// The lattice format. The specification is shardq8/codecs/lattice.py.
//
// An unsigned slot stores its square root on a lattice of float bit patterns. A signed slot
// stores its ratio to such a root, linearly. Both round with the same low-discrepancy dither.
#pragma once

namespace sq {

struct Lattice {
  static constexpr int kBlock = 128;
  using Value = u8;
  using Scale = u16;
  static constexpr bool kScaled = true;
  static SQ_FN constexpr Value zero(bool) { return 0; }

  static constexpr float kFloor = 0x1p-60f;
  static constexpr u32 kFloorBits = (127u - 60) << 23;
  static constexpr u32 kIndexStride = 0xC13FA9A9u;
  static constexpr u32 kFinest = 8, kCoarsest = 20;

  // Code c > 0 stands for the float whose bits are low + ((c - 1) << shift).
  struct Grid {
    u32 low, shift;

    static SQ_FN Grid unpack(u16 header) {
      return {u32(header >> 4) << 19, (header & 15u) + kFinest};
    }
    SQ_FN u16 pack() const { return u16((low >> 19) << 4 | (shift - kFinest)); }

    // The finest grid that spans [least, most]; failing that, the coarsest that reaches `most`.
    static SQ_FN Grid covering(u32 least, u32 most) {
      const u32 low = least >> 19 << 19;
      const u32 shift = bit_length((max(most - low, 1u) - 1) / 254 | (1u << (kFinest - 1)));
      if (shift < kCoarsest) return {low, shift};
      const u32 top = (most + (1u << kCoarsest) - 1) >> kCoarsest;
      return {max(low >> kCoarsest, top - 254) << kCoarsest, kCoarsest};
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
          unit_[slot] = from_bits(u32(block.scale(slot)) << 16) * (1.0f / 127);
        } else {
          block.open(slot, root_codes_[slot]);
          grid_[slot] = Grid::unpack(block.scale(slot));
        }
        largest_[slot] = splat(0u);
        least_[slot] = splat(~0u);
      }
    }

    SQ_FN void decode(int j, F (&state)[kSlots]) const {
      F roots[kSlots];
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Rule::is_signed(slot)) continue;
        const Grid grid = grid_[slot];
        const U code = as_unsigned(root_codes_[slot].get(j));
        const U point = shift_left(code, grid.shift) + (grid.low - (1u << grid.shift));
        roots[slot] = from_bits(code == 0u ? splat(kFloorBits) : point);
        state[slot] = roots[slot] * roots[slot];
      }
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!Rule::is_signed(slot)) continue;
        state[slot] = to_float(ratio_codes_[slot].get(j)) * unit_[slot];
        if (Rule::relative_to(slot) >= 0) state[slot] *= roots[Rule::relative_to(slot)];
      }
    }

    SQ_FN void keep(int j, const F (&state)[kSlots]) {
      const F witness = state[Rule::kWitness];
      const auto sound =
          (Rule::is_signed(Rule::kWitness) ? abs(witness) : witness) <= kLargestState;
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Rule::is_signed(slot)) continue;
        const F unfloored = root(state[slot]);  // the rule took the same root: it is done once
        kept_[slot][j] = max(sound ? unfloored : splat(0.0f), splat(kFloor));
        largest_[slot] = max(largest_[slot], bits(kept_[slot][j]));
        // The subtraction wraps the floor itself around, out of the minimum's way.
        least_[slot] = min(least_[slot], bits(kept_[slot][j]) - (kFloorBits + 1));
      }
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!Rule::is_signed(slot)) continue;
        F ratio = sound ? state[slot] : splat(0.0f);
        if (Rule::relative_to(slot) >= 0) ratio = divide(ratio, kept_[Rule::relative_to(slot)][j]);
        kept_[slot][j] = ratio;
        largest_[slot] = max(largest_[slot], bits(abs(ratio)));
      }
    }

    SQ_FN void encode(const Block& block, u32 phase) {
      SQ_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Rule::is_signed(slot)) {
          encode_ratios(block, slot, phase);
        } else {
          encode_roots(block, slot, phase);
        }
      }
    }

   private:
    SQ_FN void encode_roots(const Block& block, int slot, u32 phase) {
      const u32 most = block.largest(largest_[slot]);
      // A block with nothing above the floor wraps back to the floor, which is `most` as well.
      const Grid grid = Grid::covering(block.least(least_[slot]) + (kFloorBits + 1), most);
      block.set_scale(slot, grid.pack());
      const u32 origin = grid.low - (1u << grid.shift);
      SQ_UNROLL_VALUES
      for (int j = 0; j < Block::kValues; ++j) {
        const U point = bits(kept_[slot][j]);
        const U dither = shift_right(block.noise(j, kIndexStride, phase), 32 - grid.shift);
        const U code = shift_right(max(point, splat(grid.low)) - origin + dither, grid.shift);
        root_codes_[slot].set(j, as_signed(point == kFloorBits ? splat(0u) : code));
      }
      root_codes_[slot].flush();
    }

    SQ_FN void encode_ratios(const Block& block, int slot, u32 phase) {
      const u32 most = max(block.largest(largest_[slot]), bits(1e-30f));
      const u32 scale = (most + 0xFFFFu) >> 16;
      block.set_scale(slot, u16(scale));
      const float to_fixed = divide(127.0f * 65536, from_bits(scale << 16));
      SQ_UNROLL_VALUES
      for (int j = 0; j < Block::kValues; ++j) {
        const I dither = as_signed(block.noise(j, kIndexStride, phase) >> 16);
        ratio_codes_[slot].set(j, (nearest(kept_[slot][j] * to_fixed) + dither) >> 16);
      }
      ratio_codes_[slot].flush();
    }

    // A slot uses one member of each pair, and the compiler drops the other.
    typename Block::template Column<i8> ratio_codes_[kSlots];
    typename Block::template Column<u8> root_codes_[kSlots];
    float unit_[kSlots];
    Grid grid_[kSlots];

    U largest_[kSlots], least_[kSlots];
    F kept_[kSlots][Block::kValues];
  };
};

}  // namespace sq
