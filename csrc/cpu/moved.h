// The change of a weight on a CPU. It keeps denormal weights, although the threads flush denormals.
#pragma once

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace sq {

// These bits of the exponent are clear below 2^-111.
constexpr u32 kHighExponent = 0x78000000u;

// Zero where a weight is denormal or could shrink to that. A weight of zero wraps around.
SQ_FN U magnitude_class(F weight) { return (bits(weight) - 1u) & kHighExponent; }

SQ_FN bool has_tiny(F weight) {
  if (kSame<SQ_WEIGHT, fp16>) return false;  // its denormals are normal in fp32
  return SQ_BY_ISA(
      _mm512_testn_epi32_mask((__m512i)(bits(weight) - 1u), (__m512i)splat(kHighExponent)),
      _mm256_movemask_ps((F)(magnitude_class(weight) == 0u)), !vminvq_u32(magnitude_class(weight)),
      !fold(magnitude_class(weight), [](U a, U b) { return min(a, b); }));
}

// weight * shrink + direction * size
template <class Size>
SQ_FN F moved(F weight, F direction, Size size, float shrink = 1) {
  const F flushed = fma(direction, size, weight * shrink);
  if (__builtin_expect(!has_tiny(weight), true)) return flushed;
  const FlushDenormals keep(false);
  // The compiler may not move arithmetic on a volatile across the change of mode.
  const volatile F before = weight;
  const volatile F after = fma(direction, size, before * shrink);
  // The other lanes stay flushed, so that no result depends on a register's width.
  return magnitude_class(weight) == 0u ? F(after) : flushed;
}

}  // namespace sq
