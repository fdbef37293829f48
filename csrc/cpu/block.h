// One block, as a CPU thread sees it: dense memory, a register at a time.
#pragma once

#include "cpu/memory.h"
#include "cpu/moved.h"
#include "step.h"

namespace sq {

struct CpuBlock {
  static constexpr int kScales = Codec::kPacked ? kLanes : 1;  // see batch.h
  static constexpr int kSize = kScales * Codec::kBlock;
  static constexpr int kValues = kSize / kLanes;
  static constexpr int kLag = 2;  // by then its square root is ready

  template <class T>
  struct Column {
    T* data;
    I pending[4];

    SQ_FN auto get(int j) const { return load(data + j * kLanes); }
    SQ_FN void set(int j, F value) { store(data + j * kLanes, value); }
    SQ_FN void set(int j, I code) {
      pending[j % 4] = code;
      if (j % 4 == 3) store_codes(data + (j - 3) * kLanes, pending);
    }
    SQ_FN void flush() {}
  };

  Weight* weights;
  Grad* grads;
  Codec::Value* values[kMaxSlots];
  Codec::Scale* scales[kMaxSlots];
  i16* corrections;
  u32 first;  // noise wraps at 2^32, so the low bits of the index are enough

  SQ_FN void open_weights(Column<Weight>& column) const { column.data = weights; }
  SQ_FN void open_grads(Column<Grad>& column) const { column.data = grads; }
  SQ_FN void open_corrections(Column<i16>& column) const { column.data = corrections; }
  template <class T>
  SQ_FN void open(int slot, Column<T>& column) const {
    column.data = reinterpret_cast<T*>(values[slot]);
  }

  SQ_FN Codec::Scale scale(int slot) const { return *scales[slot]; }
  SQ_FN void set_scale(int slot, Codec::Scale scale) const { *scales[slot] = scale; }

  // index * stride + phase, for the elements of value j
  SQ_FN U noise(int j, u32 stride, u32 phase) const {
    const U lanes = each_lane<U>([&](int lane) { return u32(lane) * stride; });
    return (lanes + (first * stride + phase)) + splat(u32(j) * (kLanes * stride));
  }

  static SQ_FN u32 largest(U x) {
    return fold(x, [](auto a, auto b) { return max(a, b); });
  }
  static SQ_FN u32 least(U x) {
    return fold(x, [](auto a, auto b) { return min(a, b); });
  }
  static SQ_FN u32 total(U x) {
    return fold(x, [](auto a, auto b) { return a + b; });
  }

  // A block is so much work that the processor never looks far enough ahead by itself.
  SQ_FN void prefetch(unsigned start = 0, unsigned count = kSize) const {
    prefetch_after(weights + start, count);
    prefetch_after(grads + start, count);
    if (kCorrected) prefetch_after(corrections + start, count);
    SQ_UNROLL
    for (int slot = 0; slot < kColumns; ++slot) prefetch_after(values[slot] + start, count);
  }
  // The address may lie past the tensor's end, where a prefetch does nothing.
  template <class T>
  static SQ_FN void prefetch_after(const T* block, unsigned count = kSize) {
    constexpr u64 kElementsAhead = 1024, kLine = 64;
    SQ_UNROLL
    for (u64 offset = 0; offset < count * sizeof(T); offset += kLine)
      __builtin_prefetch(reinterpret_cast<void*>(u64(block) + kElementsAhead * sizeof(T) + offset));
  }

  SQ_FN void advance() {
    if (kCorrected) corrections += kSize;
    weights += kSize;
    grads += kSize;
    first += kSize;
    SQ_UNROLL
    for (int slot = 0; slot < Rule::kSlots; ++slot) {
      if (slot < kColumns) values[slot] += kSize;
      if (Codec::kScaled) scales[slot] += kScales;
    }
  }
};

}  // namespace sq
