// The kernels' vocabulary on a GPU, where a thread holds plain numbers. It uses only what NVRTC
// has built in, so that users need no CUDA toolkit.
#pragma once

#include "types.h"

#define SQ_FN __device__ __forceinline__
#define SQ_TABLE __device__ constexpr float
#define SQ_UNROLL _Pragma("unroll")
#define SQ_UNROLL_VALUES SQ_UNROLL
#define SQ_ROLLED _Pragma("unroll 1")

// From libdevice, which NVRTC links. cuda_fp16.h would need the toolkit's headers.
extern "C" __device__ float __nv_half2float(unsigned short);
extern "C" __device__ unsigned short __nv_float2half_rn(float);

namespace sq {

using F = float;
using I = i32;
using U = u32;

template <class T>
SQ_FN T splat(T x) {
  return x;
}

SQ_FN U bits(F x) { return __float_as_uint(x); }
SQ_FN F from_bits(U x) { return __uint_as_float(x); }
SQ_FN I as_signed(U x) { return I(x); }
SQ_FN U as_unsigned(I x) { return U(x); }
SQ_FN F to_float(I x) { return F(x); }
SQ_FN I truncate(F x) { return I(x); }
SQ_FN I nearest(F x) { return __float2int_rn(x); }

template <class T>
SQ_FN T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
SQ_FN T min(T a, T b) {
  return a < b ? a : b;
}
SQ_FN F max(F a, F b) { return fmaxf(a, b); }
SQ_FN F min(F a, F b) { return fminf(a, b); }
SQ_FN F abs(F x) { return fabsf(x); }
SQ_FN F fma(F a, F b, F c) { return fmaf(a, b, c); }

// weight + direction * size, and the same with the weight shrunk first. They alone keep denormals.
SQ_FN F moved(F weight, F direction, F size) { return __fmaf_ieee_rn(direction, size, weight); }
SQ_FN F moved(F weight, F direction, F size, F shrink) {
  return moved(__fmaf_ieee_rn(weight, shrink, -0.0f), direction, size);
}

// Both are approximate, to 2 ulp, and take one special-function instruction each.
SQ_FN F root(F x) { return sqrtf(x); }
SQ_FN F divide(F a, F b) { return __fdividef(a, b); }

SQ_FN u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }
SQ_FN u32 bit_length(u32 nonzero) { return 32 - __clz(int(nonzero)); }
SQ_FN U shift_left(U x, u32 count) { return x << count; }
SQ_FN U shift_right(U x, u32 count) { return x >> count; }
SQ_FN U unless_zero(U test, U x) { return test ? x : 0; }
SQ_FN bool any(bool holds) { return holds; }
SQ_FN F look_up(const float (&table)[8], I index) { return table[index & 7]; }
SQ_FN F gather(const float* table, I index) { return table[index]; }

SQ_FN F widen(float x) { return x; }
SQ_FN F widen(bf16 x) { return from_bits(u32(x.bits) << 16); }
SQ_FN F widen(fp16 x) { return __nv_half2float(x.bits); }
SQ_FN I widen(u8 code) { return code; }
SQ_FN I widen(i8 code) { return code; }
SQ_FN I widen(i16 code) { return code; }

SQ_FN void narrow(float& to, F x) { to = x; }
SQ_FN void narrow(fp16& to, F x) { to.bits = __nv_float2half_rn(x); }
SQ_FN void narrow(bf16& to, F x) {
  // Stochastic rounding has left nothing to round, and a computed NaN has its top fraction bit set.
  const U to_even = (bits(x) + 0x7FFFu + (bits(x) >> 16 & 1u)) >> 16;
  to.bits = u16(SQ_STOCHASTIC ? bits(x) >> 16 : x == x ? to_even : 0x7FC0u);
}
SQ_FN void narrow(i16& to, I code) { to = i16(code); }
SQ_FN void narrow(u8& to, I code) { to = u8(code); }
// Only rounding can take a code out of range, and only upwards.
SQ_FN void narrow(i8& to, I code) { to = i8(min(code, 127)); }

}  // namespace sq
