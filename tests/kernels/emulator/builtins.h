// What NVRTC has built in, as far as the kernels use it. Anything else fails to compile.
#pragma once

#include <math.h>
#include <string.h>

#include "warp.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __builtin_assume(condition)

inline unsigned __shfl_xor_sync(unsigned mask, unsigned value, int gap,
                                int line = __builtin_LINE()) {
  emulator::this_lane().shuffle = {mask, value, unsigned(gap), line};
  emulator::yield();
  return emulator::this_lane().received;
}

inline void __syncwarp(int line = __builtin_LINE()) { __shfl_xor_sync(~0u, 0, 0, line); }

// Fibers never run at once.
inline void atomicAdd(unsigned long long* to, unsigned long long amount) { *to += amount; }
inline void atomicMax(unsigned* to, unsigned value) { *to = *to > value ? *to : value; }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __uint128_t(a) * b >> 64;
}
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

inline int __float2int_rn(float x) {
  return x != x ? 0 : int(fmin(fmax(nearbyint(x), -0x1p31), 0x1p31 - 1));
}

// It ignores --ftz. Changing the mode is slow, and cannot matter to a sum this large.
inline float __fmaf_ieee_rn(float a, float b, float c) {
  const float flushed = fmaf(a, b, c);
  if (fabsf(flushed) > 0x1p-60f) return flushed;
  const sq::FlushDenormals keep(false);
  const volatile float factor = a, result = fmaf(factor, b, c);
  return result;
}

// As on a GPU, the reciprocal of a divisor above 2^126 is flushed to zero.
inline float __fdividef(float a, float b) { return a * (1.0f / b); }

extern "C" float __nv_half2float(unsigned short half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  float magnitude = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return half >> 15 ? -magnitude : magnitude;
}

extern "C" unsigned short __nv_float2half_rn(float x) {
  if (x != x) return 0x7FFF;
  const float magnitude = fminf(fabsf(x), 65536);  // which encodes as infinity
  const int exponent = ilogbf(fmaxf(magnitude, 0x1p-14f));
  const int steps = int(nearbyintf(ldexpf(magnitude, 10 - exponent)));
  return (signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + steps);
}
