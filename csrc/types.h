// Scalar types. NVRTC has no standard headers, so they are spelled out.
#pragma once

namespace sq {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

using fp32 = float;
struct bf16 {
  u16 bits;
};
struct fp16 {
  u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

constexpr u32 kSignBit = 0x80000000u;
constexpr u32 kInfinityBits = 0x7F800000u;

constexpr int kMaxSlots = 3;

// State above this, or NaN, is reset to zero, so that it cannot spoil its block's scale.
constexpr float kLargestState = 0x1p126f;

}  // namespace sq
