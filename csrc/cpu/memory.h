// Loads and stores between stored types and 32-bit lanes. No address needs to be aligned.
#pragma once

#include "cpu/simd.h"

namespace sq {

template <class Value>
SQ_FN Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
SQ_FN void write(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// fp16 by arithmetic, for processors without conversion instructions.
SQ_FN F widen_fp16(U half) {
  const U magnitude = half & 0x7FFFu;
  const U normal =
      (magnitude << 13) + (magnitude >= 0x7C00u ? splat(224u << 23) : splat(112u << 23));
  const U subnormal = bits(to_float(as_signed(magnitude)) * 0x1p-24f);
  return from_bits((magnitude < 0x400u ? subnormal : normal) | (half & 0x8000u) << 16);
}

SQ_FN Vector<u16> narrow_fp16(F x) {
  const U magnitude = bits(abs(x));
  const U normal = (magnitude - (112u << 23) + 0xFFFu + (magnitude >> 13 & 1u)) >> 13;
  const U subnormal = bits(abs(x) + 0.5f) - bits(0.5f);
  const U number = abs(x) < 0x1p-14f ? subnormal : min(normal, splat(0x7C00u));
  const U half = (x == x ? number : splat(0x7E00u)) | (bits(x) >> 16 & 0x8000u);
  return __builtin_convertvector(half, Vector<u16>);
}

SQ_FN F load(const float* from) { return read<F>(from); }

SQ_FN I load(const u8* from) {
  return (I)SQ_BY_ISA(_mm512_cvtepu8_epi32(read<__m128i>(from)),
                      _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)),
                      vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<u32>(from))))),
                      __builtin_convertvector(read<Vector<u8>>(from), I));
}

SQ_FN I load(const i8* from) {
  return (I)SQ_BY_ISA(_mm512_cvtepi8_epi32(read<__m128i>(from)),
                      _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)),
                      vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<u32>(from))))),
                      __builtin_convertvector(read<Vector<i8>>(from), I));
}

SQ_FN I load(const i16* from) {
  return (I)SQ_BY_ISA(_mm512_cvtepi16_epi32(read<__m256i>(from)),
                      _mm256_cvtepi16_epi32(read<__m128i>(from)), vmovl_s16(read<int16x4_t>(from)),
                      __builtin_convertvector(read<Vector<i16>>(from), I));
}

SQ_FN U load(const u16* from) { return __builtin_convertvector(read<Vector<u16>>(from), U); }

SQ_FN F load(const bf16* from) {
  return from_bits(SQ_BY_ISA(
      (U)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA,  // into the upper halves
                                        (__m512i)each_lane<I>([](int lane) { return lane << 16; }),
                                        _mm512_castsi256_si512(read<__m256i>(from))),
      (U)_mm256_shuffle_epi8(  // the same, from a load that fills both halves for free
          _mm256_broadcastsi128_si256(read<__m128i>(from)),
          (__m256i)each_lane<U>([](u32 lane) { return 0x1008080 + lane * 0x2020000; })),
      (U)vshll_n_u16(read<uint16x4_t>(from), 16),
      __builtin_convertvector(read<Vector<u16>>(from), U) << 16));
}

SQ_FN F load(const fp16* from) {
  return SQ_BY_ISA(_mm512_cvtph_ps(read<__m256i>(from)), _mm256_cvtph_ps(read<__m128i>(from)),
                   vcvt_f32_f16(read<float16x4_t>(from)),
                   widen_fp16(__builtin_convertvector(read<Vector<u16>>(from), U)));
}

SQ_FN void store(float* to, F x) { write(to, x); }

SQ_FN void store(u16* to, U x) { write(to, __builtin_convertvector(x, Vector<u16>)); }

SQ_FN void store(fp16* to, F x) {
  write(to,
        SQ_BY_ISA(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT),
                  _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), vcvt_f16_f32(x), narrow_fp16(x)));
}

SQ_FN void store(bf16* to, F x) {
  // Stochastic rounding has left nothing to round, and a computed NaN has its top fraction bit set.
  const U to_even = bits(x) + 0x7FFFu + (bits(x) >> 16 & 1u);
  const U rounded = SQ_STOCHASTIC ? bits(x) : x == x ? to_even : splat(0x7FC00000u);
#if SQ_LANES == 16
  const I upper_halves = each_lane<I>([](int lane) { return 0x30001 + lane * 0x40004; });
  const __m512i halves = _mm512_permutexvar_epi16((__m512i)upper_halves, (__m512i)rounded);
  write(to, _mm512_castsi512_si256(halves));
#elif SQ_LANES == 8
  const __m256i half = (__m256i)(rounded >> 16);
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1)));
#else
  write(to, __builtin_convertvector(rounded >> 16, Vector<u16>));
#endif
}

// Codes go four registers at a time, which is what x86 needs to narrow them cheaply.
template <class Code>
SQ_FN void store_codes(Code* to, const I (&codes)[4]) {
  constexpr bool kSigned = kSame<Code, i8>;
#if SQ_LANES == 16
  const __m512i low = _mm512_packs_epi32((__m512i)codes[0], (__m512i)codes[1]);
  const __m512i high = _mm512_packs_epi32((__m512i)codes[2], (__m512i)codes[3]);
  const __m512i bytes = kSigned ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high);
  const I order = each_lane<I>([](int lane) { return lane % 4 * 4 + lane / 4; });
  write(to, _mm512_permutexvar_epi32((__m512i)order, bytes));
#elif SQ_LANES == 8
  const __m256i low = _mm256_packs_epi32((__m256i)codes[0], (__m256i)codes[1]);
  const __m256i high = _mm256_packs_epi32((__m256i)codes[2], (__m256i)codes[3]);
  const __m256i bytes = kSigned ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
  write(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  SQ_UNROLL
  for (int part = 0; part < 4; ++part) {
    // Only rounding can take a code out of range, and only a signed one, upwards.
    const I code = kSigned ? min(codes[part], splat(127)) : codes[part];
    write(to + part * kLanes, __builtin_convertvector(code, Vector<Code>));
  }
#endif
}

SQ_FN void store_codes(i16* to, const I (&codes)[4]) {
  SQ_UNROLL
  for (int part = 0; part < 4; ++part)
    write(to + part * kLanes, __builtin_convertvector(codes[part], Vector<i16>));
}

}  // namespace sq
