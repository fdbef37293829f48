// Pairs of registers in the order in which x86 widens and narrows 16-bit values, which saves moving
// them across 128-bit groups. Of each eight elements, the first register holds the first four.
#pragma once

#include "cpu/memory.h"

#if SQ_LANES == 16
#define SQ_X86(name) _mm512_##name
#define SQ_BY_WIDTH(avx512, avx2) avx512
#else
#define SQ_X86(name) _mm256_##name
#define SQ_BY_WIDTH(avx512, avx2) avx2
#endif

namespace sq::pairs {

constexpr int kPair = 2 * kLanes;
using Packed = SQ_BY_WIDTH(__m512i, __m256i);
using HalfPacked = SQ_BY_WIDTH(__m256i, __m128i);
typedef u16 Words __attribute__((vector_size(sizeof(Packed))));

// The index of the element in a lane of register j.
SQ_FN constexpr int element(int j, int lane = 0) {
  return j / 2 * kPair + j % 2 * 4 + lane / 4 * 8 + lane % 4;
}

// The lanes of the pair's register j, from their lower and upper 16 bits.
SQ_FN U widen(int j, Packed lower, Packed upper) {
  return U(j % 2 ? SQ_X86(unpackhi_epi16)(lower, upper) : SQ_X86(unpacklo_epi16)(lower, upper));
}

// x >> 16. With AVX2 it is a shuffle, for which AMD's processors have more units.
SQ_FN U upper_half(U x) {
  const U order = each_lane<U>([](u32 lane) { return 0x80800302u + lane % 4 * 0x404; });
  return kLanes == 16 ? x >> 16 : U(SQ_X86(shuffle_epi8)(Packed(x), Packed(order)));
}

SQ_FN Packed upper_halves(U first, U second) {
#if SQ_LANES == 16
  const auto order =
      Packed(each_lane<U>([](u32 lane) { return 0x7060302 + lane % 2 * 0x8080808; }));
  return _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(Packed(first), order), 0xFF00FF00FF00FF00,
                                  Packed(second), order);
#else
  return _mm256_packus_epi32(Packed(upper_half(first)), Packed(upper_half(second)));
#endif
}

// Register j of the elements at `from`.
SQ_FN F get(const float* from, int j) {
#if SQ_LANES == 16
  const float* pair = from + j / 2 * kPair;
  return j % 2 ? alternate_groups<true>(load(pair), load(pair + kLanes))
               : alternate_groups<false>(load(pair), load(pair + kLanes));
#else
  return _mm256_insertf128_ps(_mm256_castps128_ps256(read<__m128>(from + element(j))),
                              read<__m128>(from + element(j, 4)), 1);
#endif
}
SQ_FN F get(const bf16* from, int j) {
  return from_bits(widen(j, Packed{}, read<Packed>(from + j / 2 * kPair)));
}
// Signed integers come out 2^16 times too large.
SQ_FN F get(const i16* from, int j) {
  return to_float(as_signed(widen(j, Packed{}, read<Packed>(from + j / 2 * kPair))));
}

SQ_FN void put(float* to, const F (&pair)[2]) {
#if SQ_LANES == 16
  SQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    const I order = each_lane<I>(
        [&](int lane) { return lane / 4 % 2 * kLanes + half * 8 + lane / 8 * 4 + lane % 4; });
    write(to + half * kLanes, _mm512_permutex2var_ps(pair[0], Packed(order), pair[1]));
  }
#else
  write(to, _mm256_permute2f128_ps(pair[0], pair[1], 0x20));
  write(to + kLanes, _mm256_permute2f128_ps(pair[0], pair[1], 0x31));
#endif
}

// Stores what packing two pairs' words into bytes gives, which takes eight from each in turn.
SQ_FN void put(u8* to, Packed bytes) {
  write(to, SQ_BY_WIDTH(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), bytes),
                        _mm256_permute4x64_epi64(bytes, 0xD8)));
}

// A bit for each lane in which a comparison holds.
SQ_FN unsigned lanes_where(I holds) {
  return SQ_BY_WIDTH(_mm512_movepi32_mask(Packed(holds)), _mm256_movemask_ps(F(holds)));
}

template <class Comparison>
SQ_FN bool any_word(Comparison holds) {
  return SQ_BY_WIDTH(_mm512_movepi16_mask, _mm256_movemask_epi8)(Packed(holds));
}

// The value must be in a register by this point. Without that, the compiler would put off sums and
// minima until a pass ends, and keep their terms in memory.
template <class Value>
SQ_FN void settle(Value& value) {
  asm volatile("" : "+v"(value));
}

// Shifts all lanes alike. AMD's older processors are slow with a count in each lane, and Intel's
// with one count for all.
class Shift {
 public:
  SQ_FN explicit Shift(u32 places)
      : places_(SQ_BY_WIDTH(_mm512_set1_epi32, _mm_cvtsi32_si128)(places)) {
    settle(places_);
  }
  SQ_FN U left(U x) const {
    return U(SQ_BY_WIDTH(_mm512_sllv_epi32, _mm256_sll_epi32)(Packed(x), places_));
  }
  SQ_FN U right(U x) const {
    return U(SQ_BY_WIDTH(_mm512_srlv_epi32, _mm256_srl_epi32)(Packed(x), places_));
  }
  SQ_FN I right(I x) const {
    return I(SQ_BY_WIDTH(_mm512_srav_epi32, _mm256_sra_epi32)(Packed(x), places_));
  }

 private:
  SQ_BY_WIDTH(__m512i, __m128i) places_;
};

}  // namespace sq::pairs
