// Both of Adam's moments in one byte. The specification is shardq8/codecs/lattice4.py.
//
// A block is only 32 weights, so what is done once per block is written in F, I and U too. A CPU
// then does it for a block in each lane (cpu/batch.h), and a GPU thread for its own (`State`).
#pragma once

#include "rules/base.h"

namespace sq {

struct Lattice4 {
  static constexpr int kBlock = 32;
  using Value = u8;
  using Scale = u16;
  static constexpr bool kScaled = true;
  static constexpr bool kPacked = true;
  static SQ_FN constexpr Value zero(bool) { return 0; }

  static constexpr float kFloor = 0x1p-60f;
  static constexpr u32 kIndexStride = 0xC13FA9A9u;
  static constexpr u32 kFinest = 18, kCoarsest = 24;
  static constexpr u32 kLeastUnit = (127u - 24) << 7;  // as bfloat16
  static constexpr float kSteps = 15 + 0x1p-10f, kMargin = 1 + 0x1p-12f;

  // A weight's new state, as it is to be rounded.
  struct Kept {
    F ratio;
    U point;  // the bits of its root

    template <class Rule>
    static SQ_FN Kept of(const F* state) {
      const auto sound = is_sound<Rule>(state);
      // The rule took the same root, so the compiler takes it once.
      const F s = root(state[1]), ratio = divide(state[0], max(s, splat(kFloor)));
      return {sound ? ratio : splat(0.0f), bits(sound ? s : splat(0.0f))};
    }
  };

  struct Range {
    F least_ratio, most_ratio;
    U least_point, most_point;  // the first is less 1, which wraps zero out of the minimum's way

    SQ_FN void add(Kept kept, bool is_first) {
      least_ratio = is_first ? kept.ratio : min(least_ratio, kept.ratio);
      most_ratio = is_first ? kept.ratio : max(most_ratio, kept.ratio);
      least_point = is_first ? kept.point - 1u : min(least_point, kept.point - 1u);
      most_point = is_first ? kept.point : max(most_point, kept.point);
    }
  };

  struct Decoder {
    U turn;  // brings the lowest level's code to 0
    F unit, lowest;
    U base, shift;

    static SQ_FN Decoder from(U ratio_header, U root_header) {
      const U below = ratio_header & 15u;
      const F unit = from_bits(((ratio_header >> 4) + kLeastUnit) << 16);
      return {below << 4, unit * (1.0f / 16), -(to_float(as_signed(below)) * unit),
              root_header >> 3 << kFinest, (root_header & 7u) + kFinest};
    }

    SQ_FN void decode(I byte, F* state) const {
      const U code = as_unsigned(byte) & 15u, level = (as_unsigned(byte) + turn) & 0xF0u;
      const F s = from_bits(unless_zero(code, base + (code << shift)));
      state[0] = fma(to_float(as_signed(level)), unit, lowest) * max(s, splat(kFloor));
      state[1] = s * s;
    }

    // Two steps up the grid multiply a root by at most this.
    SQ_FN F slack() const { return from_bits(bits(1.0f) + (splat(2u) << shift)); }
  };

  struct Encoder {
    F inverse, dither;
    U offset, shift;

    // Also gives the two headers.
    static SQ_FN Encoder covering(const Range& range, U noise, U* headers) {
      Encoder encoder;
      headers[0] = encoder.cover_ratios(range, noise);
      headers[1] = encoder.cover_roots(range, noise);
      return encoder;
    }

    SQ_FN I encode(Kept kept) const {
      const I code = max(as_signed(kept.point + offset) >> as_signed(shift), splat(1));
      return (level(kept.ratio) << 4 & 0xF0) |
             as_signed(unless_zero(kept.point, as_unsigned(code)));
    }

    // It is 16 too high, so that truncation rounds down.
    SQ_FN I level(F ratio) const { return truncate(fma(ratio, inverse, dither)); }

    SQ_FN U cover_ratios(const Range& range, U noise) {
      const F least = min(range.least_ratio, splat(0.0f));
      const F most = max(range.most_ratio, splat(0x1p-30f)), peak = max(most, -least);
      const F steps = to_float(truncate(divide(peak, most - least) * kSteps));
      const U unit = max((bits(divide(peak, steps) * kMargin) >> 16) + 1u, splat(kLeastUnit));
      inverse = divide(splat(1.0f), from_bits(unit << 16));
      dither = from_bits(noise >> 16 << 3 | bits(16.0f));
      return min(unit - kLeastUnit, splat(4095u)) << 4 | as_unsigned(16 - level(least));
    }

    SQ_FN U cover_roots(const Range& range, U noise) {
      const U most = max(range.most_point, splat(bits(0x1p-63f)));
      const U least = min(range.least_point, most - 1u) + 1u;
      const auto noise_at = [&](U count) { return noise >> (32u - count); };
      // The span is 8 to 16 steps of this grid, so the finest that fits is this or the next.
      const U exponent = bits(to_float(as_signed(most - least))) >> 23;
      const U fine = max(exponent, splat(130u + kFinest)) - 130u;
      const U steps = ((most + noise_at(fine)) >> fine) - ((least + noise_at(fine)) >> fine);
      shift = min(as_signed(steps) > 14 ? fine + 1u : fine, splat(kCoarsest));
      const U base = (((most + noise_at(shift)) >> shift) - 15u) << shift;
      offset = noise_at(shift) - base;
      return base >> (kFinest - 3) | (shift - kFinest);
    }
  };

  // The first slot does the work of both.
  template <class Rule, class Block>
  class State {
   public:
    SQ_FN explicit State(const Block& block)
        : decoder_(Decoder::from(splat(u32(block.scale(0))), splat(u32(block.scale(1))))) {
      block.open(0, codes_);
    }

    SQ_FN void decode(int j, F* state) const { decoder_.decode(codes_.get(j), state); }
    SQ_FN F slack() const { return decoder_.slack(); }

    SQ_FN void keep(int j, const F* state) {
      kept_[j] = Kept::of<Rule>(state);
      range_.add(kept_[j], j == 0);
    }

    SQ_FN void choose_scale(const Block& block, int slot, u32 phase) {
      if (slot) return;
      const Range range{block.least(range_.least_ratio), block.largest(range_.most_ratio),
                        block.least(range_.least_point), block.largest(range_.most_point)};
      U headers[2];
      encoder_ = Encoder::covering(range, block.shared_noise(kIndexStride, phase), headers);
      block.set_scale(0, headers[0]);
      block.set_scale(1, headers[1]);
    }

    SQ_FN void encode(const Block&, int slot, int j, u32) {
      if (!slot) codes_.set(j, encoder_.encode(kept_[j]));
    }

    SQ_FN void flush(int slot) {
      if (!slot) codes_.flush();
    }

   private:
    typename Block::template Column<u8> codes_;
    Decoder decoder_;
    Encoder encoder_;
    Range range_;
    Kept kept_[Block::kValues];
  };
};

}  // namespace sq
