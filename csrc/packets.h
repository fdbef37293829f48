// The 8-bit form in which gradients and updates travel. The specification is
// shardq8/kernels/packets.py.
//
// Include a device's vocabulary first.
#pragma once

namespace sq {

using Value = SQ_VALUE;

constexpr int kPacketValues = 256, kScaledTogether = 32;
constexpr int kChunk = SQ_CHUNK;
static_assert(kChunk % kPacketValues == 0, "chunks hold whole packets");

struct alignas(16) Packet {
  i8 codes[kPacketValues];
  u16 scales[kPacketValues / kScaledTogether];  // bf16
};

enum Pass : i64 { kEncode, kEncodeChange, kMean, kAdd };

struct Row {
  Value* values;  // null for zeros
  i64 count;
  i64 first_packet;
  const i64* step;  // may be null
  i64 origin;
  i64 chunks_before;
};

constexpr float kTop = 127.0f * 127.0f;
constexpr int kNotFinite = -128;
constexpr u32 kIndexStride = 0x510E527Fu;

// The arguments of a pass, each 64 bits wide.
struct Task {
  Pass pass;
  Packet* packets;
  const Value* before;
  i64 phase;
  i64 sources, source_stride;
  i64 row_count;
  Row rows[SQ_ROWS];

  SQ_FN int row_of(i64 chunk) const {
    int low = 0, high = int(row_count);
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (rows[middle].chunks_before <= chunk) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // The noise of a row's element i is i * kIndexStride more.
  SQ_FN u32 first_noise(const Row& row) const {
    const u32 step = row.step ? u32(*row.step) : 0;
    return u32(row.origin) * kIndexStride - step * 0x5AB00AC5u + u32(phase);
  }

  SQ_FN float unit_per_scale() const { return float(1.0 / double(sources) / double(kTop)); }
};

// An infinity that has stayed one has not changed.
SQ_FN F change(F now, F before) { return now == before ? splat(0.0f) : now - before; }

// What is not finite is left out of its block's scale, and so harms no other value.
SQ_FN U finite_magnitude(F value) {
  const U magnitude = bits(abs(value));
  return magnitude < kInfinityBits ? magnitude : splat(0u);
}

// Rounded up to bf16, and kept where kTop / scale is finite.
SQ_FN u16 scale_for(u32 largest) {
  return u16(min(max((largest + 0xFFFFu) >> 16, 0x880u), 0x7F7Fu));
}
SQ_FN float scale_value(u16 scale) { return from_bits(u32(scale) << 16); }

// `to_square` is kTop over the scale.
SQ_FN I encode(F value, float to_square, U noise) {
  const F square = min(from_bits(finite_magnitude(value)) * to_square, splat(kTop));
  const I root_below = truncate(root(square));
  const F below = to_float(root_below), dither = to_float(as_signed(noise >> 8)) * 0x1p-24f;
  const I code =
      square - below * below > dither * fma(below, 2.0f, 1.0f) ? root_below + 1 : root_below;
  return bits(abs(value)) < kInfinityBits ? (value < 0.0f ? -code : code) : splat(kNotFinite);
}

SQ_FN F decode(I code, float unit) {
  const F root = to_float(code);
  return code == kNotFinite ? from_bits(splat(0x7FC00000u)) : root * abs(root) * unit;
}

}  // namespace sq
