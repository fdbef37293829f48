// One block, as a CUDA thread sees it.
//
// A warp covers a tile of 256 elements: one block, or two blocks of 128 on 16 lanes each. A lane
// holds 8 elements, in runs of 16 bytes of weights. The lanes' runs lie side by side, so each load
// instruction of a warp reads whole cache lines.
#pragma once

#include "cuda/scalar.cuh"
#include "step.h"

namespace sq {

constexpr int kWarp = 32;
constexpr int kPerLane = 8;
constexpr int kTile = kWarp * kPerLane;
constexpr int kTeam = Codec::kBlock / kPerLane;  // lanes that share a block
constexpr int kRun = 16 / sizeof(Weight);

// The distance from a lane's first element to its j-th.
SQ_FN constexpr int spread(int j) { return j / kRun * (kTeam * kRun) + j % kRun; }

// A lane's first element within its tile.
SQ_FN int lane_start() {
  const int lane = threadIdx.x % kWarp;
  return lane / kTeam * Codec::kBlock + lane % kTeam * kRun;
}

// A run of elements as aligned words, which the compiler moves in one or two instructions.
template <class T>
struct alignas(sizeof(T) * kRun < 16 ? sizeof(T) * kRun : 16) Run {
  static constexpr int kPerWord = 4 / sizeof(T);
  u32 words[kRun / kPerWord];

  SQ_FN T get(int i) const {
    const u32 word = words[i / kPerWord] >> shift(i);
    T element;
    memcpy(&element, &word, sizeof element);
    return element;
  }
  // A word's elements must be set in order.
  SQ_FN void set(int i, T element) {
    u32 word = 0;
    memcpy(&word, &element, sizeof element);
    words[i / kPerWord] = i % kPerWord ? words[i / kPerWord] | word << shift(i) : word;
  }
  static SQ_FN constexpr int shift(int i) { return i % kPerWord * sizeof(T) * 8; }
};

// What the two kinds of block below have in common.
struct LaneView {
  static constexpr int kValues = kPerLane;

  const Segment& segment;
  i64 begin;  // this lane's first element, counted from the segment's

  // index * stride + phase, for element j. It wraps at 2^32, so 32 bits of the index are enough.
  SQ_FN U noise(int j, u32 stride, u32 phase) const {
    return (u32(segment.first + begin) * stride + phase) + u32(spread(j)) * stride;
  }

  SQ_FN u32 largest(U x) const {
    SQ_UNROLL
    for (int gap = kTeam / 2; gap; gap /= 2) x = max(x, __shfl_xor_sync(~0u, x, gap));
    return x;
  }
  SQ_FN u32 least(U x) const {
    SQ_UNROLL
    for (int gap = kTeam / 2; gap; gap /= 2) x = min(x, __shfl_xor_sync(~0u, x, gap));
    return x;
  }

  SQ_FN Codec::Scale scale(int slot) const { return *scale_at(slot); }
  SQ_FN void set_scale(int slot, Codec::Scale scale) const {
    if (threadIdx.x % kTeam == 0) *scale_at(slot) = scale;
  }
  SQ_FN Codec::Scale* scale_at(int slot) const {
    return in_global(static_cast<Codec::Scale*>(segment.state[slot].scales)) +
           u64(begin) / Codec::kBlock;
  }

  // The pointers come from a table, so the compiler cannot see which address space they are in.
  template <class T>
  static SQ_FN T* in_global(T* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
};

// A whole tile of dense, aligned memory: wide loads, and no bounds to check.
struct DenseBlock : LaneView {
  template <class T>
  struct Column {
    Run<T>* data;
    Run<T> loaded[kPerLane / kRun], changed[kPerLane / kRun];

    SQ_FN void load(void* base, i64 begin) {
      data = reinterpret_cast<Run<T>*>(in_global(static_cast<T*>(base)) + begin);
      SQ_UNROLL
      for (int run = 0; run < kPerLane / kRun; ++run) loaded[run] = data[run * kTeam];
    }
    SQ_FN auto get(int j) const { return widen(loaded[j / kRun].get(j % kRun)); }
    template <class Value>
    SQ_FN void set(int j, Value value) {
      T element;
      narrow(element, value);
      changed[j / kRun].set(j % kRun, element);
    }
    SQ_FN void flush() {
      SQ_UNROLL
      for (int run = 0; run < kPerLane / kRun; ++run) data[run * kTeam] = changed[run];
    }
  };

  SQ_FN void open_weights(Column<Weight>& column) const { column.load(segment.weight, begin); }
  SQ_FN void open_grads(Column<Grad>& column) const { column.load(segment.grad, begin); }
  template <class T>
  SQ_FN void open(int slot, Column<T>& column) const {
    column.load(segment.state[slot].values, begin);
  }

  static SQ_FN bool suits(const Segment& segment) {
    u64 addresses = u64(segment.weight) | u64(segment.grad);
    SQ_UNROLL
    for (int slot = 0; slot < Rule::kSlots; ++slot) addresses |= u64(segment.state[slot].values);
    return !segment.weight_strides && !segment.grad_strides && addresses % 16 == 0;
  }
};

// A short, strided or misaligned tile, an element at a time. Past the end it reads zero state.
struct GuardedBlock : LaneView {
  const Table& table;

  template <class T>
  struct Column {
    const GuardedBlock* block;
    T* data;
    const Strides* strides;
    T padding;

    SQ_FN auto get(int j) const { return widen(block->holds(j) ? element(j) : padding); }
    template <class Value>
    SQ_FN void set(int j, Value value) {
      if (block->holds(j)) narrow(element(j), value);
    }
    SQ_FN void flush() {}

    SQ_FN T& element(int j) const {
      const i64 index = block->begin + spread(j);
      return data[strides ? offset_of(*strides, block->segment.first + index) : index];
    }
  };

  SQ_FN bool holds(int j) const { return begin + spread(j) < segment.count; }

  SQ_FN void open_weights(Column<Weight>& column) const {
    column = {this, static_cast<Weight*>(segment.weight), table.strides(segment.weight_strides), {}};
  }
  SQ_FN void open_grads(Column<Grad>& column) const {
    column = {this, static_cast<Grad*>(segment.grad), table.strides(segment.grad_strides), {}};
  }
  template <class T>
  SQ_FN void open(int slot, Column<T>& column) const {
    column = {this, static_cast<T*>(segment.state[slot].values), nullptr,
              T(Codec::zero(Rule::is_signed(slot)))};
  }

  // A lane past the end has only zero codes to decode, which any scale will do for.
  SQ_FN Codec::Scale scale(int slot) const { return holds(0) ? LaneView::scale(slot) : 0; }
  SQ_FN void set_scale(int slot, Codec::Scale scale) const {
    if (holds(0)) LaneView::set_scale(slot, scale);
  }

  // One copy of the 64-bit divisions, in place of 24.
  static __device__ __noinline__ i64 offset_of(const Strides& strides, i64 index) {
    return strides.offset(index);
  }
};

}  // namespace sq
