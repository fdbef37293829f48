// The kernels' vocabulary on a CPU: GCC and Clang vector types, with an intrinsic wherever the
// compiler would not find the instruction. Every operation is IEEE-exact, so AVX2, AVX-512 and
// NEON give the same bits.
#pragma once

#include <math.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "types.h"

#define SQ_FN inline __attribute__((always_inline))
#define SQ_TABLE alignas(32) constexpr float
#define SQ_UNROLL _Pragma("GCC unroll 16")
// Fully: a loop that is left would keep a block's registers in memory.
#define SQ_UNROLL_VALUES _Pragma("GCC unroll 34")
#define SQ_ROLLED _Pragma("GCC unroll 1")

// Picks the expression for the instruction set at hand; the others are never parsed.
#if defined(__AVX512F__)
#define SQ_LANES 16
#define SQ_BY_ISA(avx512, avx2, neon, portable) avx512
#elif defined(__AVX2__)
#define SQ_LANES 8
#define SQ_BY_ISA(avx512, avx2, neon, portable) avx2
#elif defined(__aarch64__)
#define SQ_LANES 4
#define SQ_BY_ISA(avx512, avx2, neon, portable) neon
#else
#define SQ_LANES 4
#define SQ_BY_ISA(avx512, avx2, neon, portable) portable
#endif

namespace sq {

constexpr int kLanes = SQ_LANES;

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::Type;
using F = Vector<float>;
using I = Vector<i32>;
using U = Vector<u32>;

template <class Result, class Function>
SQ_FN Result each_lane(Function function) {
  Result result;
  SQ_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(lane);
  return result;
}

SQ_FN F splat(F x) { return x; }
SQ_FN F splat(float x) { return x - F{}; }  // adding would turn -0 into +0, and cost an operation
SQ_FN I splat(i32 x) { return x + I{}; }
SQ_FN U splat(u32 x) { return x + U{}; }

SQ_FN U bits(F x) { return (U)x; }
SQ_FN F from_bits(U x) { return (F)x; }
SQ_FN I as_signed(U x) { return (I)x; }
SQ_FN U as_unsigned(I x) { return (U)x; }
SQ_FN u32 bits(float x) {
  u32 result;
  __builtin_memcpy(&result, &x, sizeof x);
  return result;
}
SQ_FN float from_bits(u32 x) {
  float result;
  __builtin_memcpy(&result, &x, sizeof x);
  return result;
}

SQ_FN F to_float(I x) { return __builtin_convertvector(x, F); }
SQ_FN I truncate(F x) { return __builtin_convertvector(x, I); }
SQ_FN I nearest(F x) {
  return (I)SQ_BY_ISA(_mm512_cvtps_epi32(x), _mm256_cvtps_epi32(x), vcvtnq_s32_f32(x),
                      each_lane<I>([&](int lane) { return i32(lrintf(x[lane])); }));
}

template <class T>
SQ_FN T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
SQ_FN T min(T a, T b) {
  return a < b ? a : b;
}
// Neither is ever given a NaN, on which the instruction sets disagree.
SQ_FN F max(F a, F b) {
  return SQ_BY_ISA(_mm512_max_ps(a, b), _mm256_max_ps(a, b), vmaxq_f32(a, b), a > b ? a : b);
}
SQ_FN F min(F a, F b) {
  return SQ_BY_ISA(_mm512_min_ps(a, b), _mm256_min_ps(a, b), vminq_f32(a, b), a < b ? a : b);
}

SQ_FN F abs(F x) { return from_bits(bits(x) & ~kSignBit); }
SQ_FN F divide(F a, F b) { return a / b; }
SQ_FN float divide(float a, float b) { return a / b; }
SQ_FN u64 multiply_high(u64 a, u64 b) { return u64(__uint128_t(a) * b >> 64); }
SQ_FN u32 bit_length(u32 nonzero) { return 32 - __builtin_clz(nonzero); }

SQ_FN F root(F x) {
  return SQ_BY_ISA(_mm512_sqrt_ps(x), _mm256_sqrt_ps(x), vsqrtq_f32(x),
                   each_lane<F>([&](int lane) { return sqrtf(x[lane]); }));
}

template <class B, class C>
SQ_FN F fma(F a, B times, C plus) {
  const F b = splat(times), c = splat(plus);
  return SQ_BY_ISA(_mm512_fmadd_ps(a, b, c), _mm256_fmadd_ps(a, b, c), vfmaq_f32(c, a, b),
                   a * b + c);
}

SQ_FN U shift_left(U x, u32 count) { return x << count; }
SQ_FN U shift_right(U x, u32 count) { return x >> count; }

// x, or 0 where `test` is. That must be below 2^31.
SQ_FN U unless_zero(U test, U x) {
  return SQ_BY_ISA(test != 0u ? x : U{}, (U)_mm256_sign_epi32((__m256i)x, (__m256i)test),
                   test != 0u ? x : U{}, test != 0u ? x : U{});
}

// Whether a comparison holds in any lane.
SQ_FN bool any(I mask) {
  return SQ_BY_ISA(_mm512_movepi32_mask((__m512i)mask), _mm256_movemask_ps((F)mask),
                   vmaxvq_u32((uint32x4_t)mask), mask[0] | mask[1] | mask[2] | mask[3]);
}

// table[index mod 8]
SQ_FN F look_up(const float (&table)[8], I index) {
  return SQ_BY_ISA(
      _mm512_permutexvar_ps((__m512i)index, _mm512_broadcast_f32x8(_mm256_load_ps(table))),
      _mm256_permutevar8x32_ps(_mm256_load_ps(table), (__m256i)index),
      (F)vqtbl2q_u8(vld1q_u8_x2((const u8*)table),
                    (uint8x16_t)((index & 7) * 0x04040404 + 0x03020100)),
      each_lane<F>([&](int lane) { return table[index[lane] & 7]; }));
}

SQ_FN F gather(const float* table, I index) {
  return SQ_BY_ISA(_mm512_i32gather_ps((__m512i)index, table, 4),
                   _mm256_i32gather_ps(table, (__m256i)index, 4),
                   each_lane<F>([&](int lane) { return table[index[lane]]; }),
                   each_lane<F>([&](int lane) { return table[index[lane]]; }));
}

// Folds the register in half until one lane is left.
template <int kWidth = kLanes, class Wide, class Function>
SQ_FN u32 fold(Wide x, Function function) {
  if constexpr (kWidth == 4) {
    x = function(x, Wide{x[2], x[3], x[0], x[1]});
    return function(x, Wide{x[1], x[0], x[3], x[2]})[0];
  } else {
    typedef u32 Half __attribute__((vector_size(kWidth * 2)));
    union {
      Wide whole;
      Half halves[2];
    } split{x};
    return fold<kWidth / 2>(function(split.halves[0], split.halves[1]), function);
  }
}

// In each group of four lanes: the even lanes of a, then those of b. Or the odd ones.
template <bool kOdd>
SQ_FN F alternate_lanes(F a, F b) {
  return SQ_BY_ISA(
      _mm512_shuffle_ps(a, b, kOdd ? 0xDD : 0x88), _mm256_shuffle_ps(a, b, kOdd ? 0xDD : 0x88),
      kOdd ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b), (F{a[kOdd], a[kOdd + 2], b[kOdd], b[kOdd + 2]}));
}

// The same with whole groups, where a register has several.
template <bool kOdd>
SQ_FN F alternate_groups(F a, F b) {
  return SQ_BY_ISA(_mm512_shuffle_f32x4(a, b, kOdd ? 0xDD : 0x88),
                   _mm256_permute2f128_ps(a, b, kOdd ? 0x31 : 0x20), kOdd ? b : a, kOdd ? b : a);
}

// Folds kLanes registers at once: lane i of the result is the fold of `source(i)`.
template <int kCount = kLanes, class Source, class Function>
SQ_FN auto fold_each(Source source, Function function, int first = 0) {
  if constexpr (kCount == 1) {
    return source(first);
  } else {
    using Lanes = decltype(source(0));
    const F a = (F)fold_each<kCount / 2>(source, function, first);
    const F b = (F)fold_each<kCount / 2>(source, function, first + kCount / 2);
    if constexpr (kCount <= 4)
      return function((Lanes)alternate_lanes<false>(a, b), (Lanes)alternate_lanes<true>(a, b));
    return function((Lanes)alternate_groups<false>(a, b), (Lanes)alternate_groups<true>(a, b));
  }
}

}  // namespace sq
