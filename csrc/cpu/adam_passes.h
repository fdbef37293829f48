// A faster way to the bits of step.h for the default step, Adam on the lattice, on x86.
//
// step.h pays for its rare cases in every element, and for its scales in every block. This takes
// eight blocks in short passes through the cache, and leaves every block with a rare case to
// step.h.
#pragma once

#include "cpu/block.h"
#include "rules/adam.h"

#if SQ_LANES >= 8
#include "cpu/pairs.h"

namespace sq::passes {

using namespace pairs;

constexpr bool kSuitsVariant =
    kSame<Rule, Adam<false>> && kSame<Codec, Lattice> && !kSame<Grad, fp16> &&
    (kSame<Weight, fp32> || (kSame<Weight, bf16> && (kStochastic || kCorrected)));

// This is also how far ahead a block prefetches, so each batch brings in the next.
constexpr int kBlocks = 8;

// Within these limits, and those on blocks, a finite weight can neither overflow nor become NaN.
SQ_FN bool is_ordinary(const Adam<false>::Scalars& k) {
  const bool has_l2 = bits(k.l2) << 1;
  return !has_l2 && 0.5f <= k.shrink && k.shrink <= 1 && Lattice::kFloor <= k.eps && k.eps <= 1 &&
         k.unbias2 <= 0x1p32f && fabsf(k.step_size) <= 0x1p32f;
}

// Whether no weight is tiny. With corrections all must lie from 2^-40 to 2^64, so that the unit of
// a correction needs no limits, before the step or after it.
SQ_FN bool are_ordinary(const bf16* weights) {
  constexpr u16 kLeast = (127 - 40) << 8, kSpan = (40 + 64) << 8;
  Words least = ~Words{}, most{};
  SQ_UNROLL
  for (int at = 0; at < Lattice::kBlock; at += kPair) {
    const Words words = read<Words>(weights + at);
    least = min(least, (words - 1) & u16(kHighExponent >> 16));
    most = max(most, words + words - kLeast);
  }
  return !any_word(kCorrected ? most >= kSpan : least == 0);
}

SQ_FN bool are_ordinary(const float* weights) {
  U least = splat(~0u);
  SQ_UNROLL
  for (int at = 0; at < Lattice::kBlock; at += kLanes)
    least = min(least, magnitude_class(load(weights + at)));
  return !any(least == 0u);
}

// The noise of a block's registers, one after another.
template <u32 kStride>
class Noise {
 public:
  SQ_FN Noise(u32 first, u32 phase)
      : coming_(each_lane<U>([](int lane) { return element(0, lane) * kStride; }) +
                (first * kStride + phase)) {}

  SQ_FN U next(int j) {
    const U noise = coming_;
    coming_ += (element(j + 1) - element(j)) * kStride;
    settle(coming_);
    return noise;
  }

 private:
  U coming_;
};

// The passes over several blocks. Block is a parameter so that other variants compile none of this.
template <class Block>
class Passes {
  using Rule = Adam<false>;
  static constexpr int kValues = Block::kValues;
  static constexpr u32 kFloorBits = Lattice::kFloorBits;

 public:
  static SQ_FN bool can_start(const Block& block) {
    const auto grid = Lattice::Grid::unpack(block.scale(1));
    return grid.shift < Lattice::kCoarsest && grid.low >= kFloorBits && are_ordinary(block.weights);
  }

  // Keeps the new m and sqrt(v) of block b.
  SQ_FN void update_moments(const Block& block, int b, const Prepared<Rule>& prepared) {
    const auto grid = Lattice::Grid::unpack(block.scale(1));
    const U origin = splat(grid.low - (1u << grid.shift));
    const U floor = splat(kFloorBits);
    const Shift shift(grid.shift);
    const float unit = from_bits(u32(block.scale(0)) << 16) * (1.0f / 127) * 0x1p-16f;

    // A root is taken a turn late, when v is ready, and put away at the end of that turn.
    Kept& kept = kept_[b];
    F v[2];
    SQ_UNROLL
    for (int first = 0; first < kValues; first += 2) {
      const int at = first * kLanes;
      const Packed ratio_codes = SQ_X86(cvtepi8_epi16)(read<HalfPacked>(block.values[0] + at));
      const Packed root_codes = SQ_X86(cvtepu8_epi16)(read<HalfPacked>(block.values[1] + at));
      SQ_UNROLL
      for (int j = 0; j < 2; ++j) {
        F earlier_root{};
        if (first) settle(earlier_root = root(v[j]));
        const U code = widen(j, root_codes, Packed{});
        const U point = shift.left(code) + origin;
        const F s = from_bits(
            SQ_BY_WIDTH(code == 0u ? floor : point, max(unless_zero(code, point), floor)));
        F state[2] = {to_float(as_signed(widen(j, Packed{}, ratio_codes))) * unit * s, s * s};
        const F grad = get(block.grads + at, j) * prepared.grad_factor;
        Rule::update_moments(grad, state, prepared.scalars);
        kept.moments[first + j] = state[0];
        settle(v[j] = state[1]);
        if (first) kept.roots[first - 2 + j] = earlier_root;
      }
    }
    for (int j = 0; j < 2; ++j) kept.roots[kValues - 2 + j] = root(v[j]);
  }

  // Keeps the ratios and the extremes of block b. Roots are compared as integers, so NaN is
  // largest.
  SQ_FN void find_ratios(const Block& block, int b) {
    Kept& kept = kept_[b];
    U peak = splat(0u), most = splat(kFloorBits), least = splat(~0u);
    F earlier{};
    SQ_UNROLL
    for (int j = 0; j < kValues; ++j) {
      if (const int at = j * kLanes; at % 64 == 0) {  // this pass has the time to spare
        Block::prefetch_after(block.grads + at, 64);
        for (int slot = 0; slot < 2; ++slot) Block::prefetch_after(block.values[slot] + at, 64);
      }
      const U point = bits(kept.roots[j]);
      kept.ratios[j] = divide(kept.moments[j], from_bits(max(point, splat(kFloorBits))));
      settle(most = max(most, point));
      settle(least = min(least, point - (kFloorBits + 1)));
      settle(peak = max(peak, bits(abs(earlier))));
      earlier = kept.ratios[j];
    }
    peaks_[b] = max(peak, bits(abs(earlier))), mosts_[b] = most, leasts_[b] = least;
  }

  // Works on a block in each lane, and returns a bit for each whose new state is ordinary.
  SQ_FN unsigned choose_scales() {
    const auto smaller = [](U a, U b) { return min(a, b); };
    const auto larger = [](U a, U b) { return max(a, b); };
    const U peak = fold_each([&](int b) { return peaks_[b]; }, larger);
    const U most = fold_each([&](int b) { return mosts_[b]; }, larger);
    const U least = fold_each([&](int b) { return leasts_[b]; }, smaller) + (kFloorBits + 1);
    const I is_empty = most == kFloorBits;
    const U low = (is_empty ? most : least) >> 19 << 19;
    shifts_ = splat(Lattice::kFinest);
    SQ_UNROLL
    for (u32 shift = Lattice::kFinest; shift < Lattice::kCoarsest; ++shift)
      shifts_ -= as_unsigned(as_signed(most - low) > (254 << shift));
    headers_[0] = (max(peak, splat(bits(1e-30f))) + 0xFFFFu) >> 16;
    headers_[1] = low >> 15 | (shifts_ - Lattice::kFinest);
    to_fixed_ = divide(splat(127.0f * 65536), from_bits(headers_[0] << 16));
    // A root at the floor must come out at code 0 or below, where it saturates.
    origins_ = is_empty ? low : low - (splat(1u) << shifts_);
    return lanes_where((most < bits(0x1p63f)) & (peak < bits(0x1p32f)) &
                       (shifts_ < Lattice::kCoarsest) & (origins_ >= kFloorBits));
  }

  // Writes the weights and the state of block b.
  SQ_FN void finish(const Block& block, int b, const Prepared<Rule>& prepared) const {
    const Kept& kept = kept_[b];
    const auto& k = prepared.scalars;
    for (int slot = 0; slot < 2; ++slot) block.set_scale(slot, headers_[slot][b]);
    const U origin = splat(origins_[b]);
    const F to_fixed = splat(to_fixed_[b]);
    const Shift shift(shifts_[b]), spare(32 - shifts_[b]);
    Noise<kWeightIndexStride> weight_noise(block.first, prepared.weight_phase);
    Noise<Lattice::kIndexStride> state_noise(block.first, prepared.state_phase);

    SQ_ROLLED
    for (int first = 0; first < kValues; first += 4) {
      // These come now, or the memory would idle throughout this pass.
      Block::prefetch_after(block.weights + first * kLanes, 4 * kLanes);
      if (kCorrected) Block::prefetch_after(block.corrections + first * kLanes, 4 * kLanes);
      Packed ratio_codes[2], root_codes[2];
      SQ_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        F directions[2];
        U fixed[2];
        Packed codes[2];
        SQ_UNROLL
        for (int i = 0; i < 2; ++i) {
          const int j = first + 2 * pair + i;
          directions[i] = divide(kept.moments[j], Rule::denominator(kept.roots[j], k));
          settle(directions[i]);
          const U noise = state_noise.next(i), dither = spare.right(noise);
          fixed[i] = as_unsigned(nearest(kept.ratios[j] * to_fixed)) + upper_half(noise);
          codes[i] = Packed(shift.right(as_signed(bits(kept.roots[j]) - origin + dither)));
        }
        ratio_codes[pair] = upper_halves(fixed[0], fixed[1]);
        root_codes[pair] = SQ_X86(packs_epi32)(codes[0], codes[1]);
        move_pair(block, (first + 2 * pair) * kLanes, directions, k, weight_noise);
      }
      put(block.values[0] + first * kLanes, SQ_X86(packs_epi16)(ratio_codes[0], ratio_codes[1]));
      put(block.values[1] + first * kLanes, SQ_X86(packus_epi16)(root_codes[0], root_codes[1]));
    }
  }

 private:
  static SQ_FN void move_pair(const Block& block, int at, const F (&directions)[2],
                              const Rule::Scalars& k, Noise<kWeightIndexStride>& noise) {
    constexpr u32 kBinade = kSignBit | kInfinityBits;
    F exact[2];
    SQ_UNROLL
    for (int j = 0; j < 2; ++j) {
      F weight = get(block.weights + at, j);
      if constexpr (kCorrected) {
        const F unit = from_bits((bits(weight) & kBinade) - ((23u + 16) << 23));
        weight = fma(get(block.corrections + at, j), unit, weight);
      }
      exact[j] = fma(directions[j], k.step_size, weight * k.shrink);
    }

    if constexpr (kCorrected) {
      U rounded[2];
      Packed units[2];
      SQ_UNROLL
      for (int j = 0; j < 2; ++j) {
        rounded[j] = (bits(exact[j]) + (kHalfway >> 16)) & 0xFFFF0000u;
        const F inverse_unit = from_bits(((254u + 23) << 23) - (rounded[j] & kBinade));
        units[j] = Packed(nearest((exact[j] - from_bits(rounded[j])) * inverse_unit));
      }
      write(block.weights + at, upper_halves(rounded[0], rounded[1]));
      write(block.corrections + at, SQ_X86(packs_epi32)(units[0], units[1]));
    } else if constexpr (kStochastic) {
      // A NaN weight has come from bf16, so it has no low bits for the noise to carry.
      const U first = bits(exact[0]) + upper_half(noise.next(0));
      write(block.weights + at, upper_halves(first, bits(exact[1]) + upper_half(noise.next(1))));
    } else {
      put(block.weights + at, exact);
    }
  }

  struct Kept {
    F moments[kValues], roots[kValues], ratios[kValues];
  };
  Kept kept_[kBlocks];
  U peaks_[kLanes] = {}, mosts_[kLanes] = {}, leasts_[kLanes] = {};
  U headers_[2], origins_, shifts_;
  F to_fixed_;
};

// Calls step_rare(block) for each block that is not ordinary, of which it has written nothing.
template <class Block, class StepRare>
__attribute__((noinline)) void step_blocks(Block block, i64 blocks, const Prepared<Rule>& shared,
                                           StepRare step_rare) {
  const Prepared<Rule> prepared = shared;
  Passes<Block> passes;
  for (; blocks > 0; blocks -= kBlocks) {
    const int count = int(min<i64>(blocks, kBlocks));
    unsigned ordinary = 0;
    Block ahead = block;
    for (int b = 0; b < count; ++b, ahead.advance()) {
      if (!passes.can_start(ahead)) continue;
      passes.update_moments(ahead, b, prepared);
      asm volatile("" ::: "memory");  // or the compiler would keep the results a second time
      passes.find_ratios(ahead, b);
      ordinary |= 1u << b;
    }
    ordinary &= passes.choose_scales();
    for (int b = 0; b < count; ++b, block.advance())
      ordinary >> b & 1 ? passes.finish(block, b, prepared) : step_rare(block);
  }
}

}  // namespace sq::passes
#endif
