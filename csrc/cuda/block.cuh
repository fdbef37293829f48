// One block, as a CUDA thread sees it.
//
// A warp covers a tile of 256 elements: one block, or several on a team of lanes each. A lane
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

// The value of the lane whose number differs by the bit `gap`.
SQ_FN U swapped(U x, int gap) { return __shfl_xor_sync(~0u, x, gap); }
SQ_FN F swapped(F x, int gap) { return from_bits(swapped(bits(x), gap)); }

// What the two kinds of block below have in common.
struct LaneView {
  static constexpr int kValues = kPerLane;
  static constexpr int kLag = 0;  // other warps fill the wait

  const Segment& segment;
  i64 begin;  // this lane's first element, counted from the segment's

  // index * stride + phase, for element j. It wraps at 2^32, so 32 bits of the index are enough.
  SQ_FN U noise(int j, u32 stride, u32 phase) const {
    return (u32(segment.first + begin) * stride + phase) + u32(spread(j)) * stride;
  }

  // The same, for the block's first element.
  SQ_FN U shared_noise(u32 stride, u32 phase) const {
    return (u32(segment.first) + u32(begin) / Codec::kBlock * Codec::kBlock) * stride + phase;
  }

  template <int kLanes = kTeam, class T>
  static SQ_FN T largest(T x) {
    SQ_UNROLL
    for (int gap = kLanes / 2; gap; gap /= 2) x = max(x, swapped(x, gap));
    return x;
  }
  template <class T>
  static SQ_FN T least(T x) {
    SQ_UNROLL
    for (int gap = kTeam / 2; gap; gap /= 2) x = min(x, swapped(x, gap));
    return x;
  }
  template <int kLanes = kTeam>
  static SQ_FN u32 total(U x) {
    SQ_UNROLL
    for (int gap = kLanes / 2; gap; gap /= 2) x += swapped(x, gap);
    return x;
  }

  SQ_FN Codec::Scale scale(int slot) const { return *scale_at(slot); }
  SQ_FN void set_scale(int slot, Codec::Scale scale, bool exists = true) const {
    __syncwarp();  // the other lanes have read the old scale, and a shuffle orders no memory
    if (exists && threadIdx.x % kTeam == 0) *scale_at(slot) = scale;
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
//
// Gradients may lie anywhere in a larger buffer, as in DDP's buckets and FSDP2's. Without
// kAlignedGrads they alone are read an element at a time, from the same cache lines.
template <bool kAlignedGrads>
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
    SQ_FN void load_each(void* base, i64 begin) {
      const T* first = in_global(static_cast<T*>(base)) + begin;
      SQ_UNROLL
      for (int j = 0; j < kPerLane; ++j) loaded[j / kRun].set(j % kRun, first[spread(j)]);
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
  SQ_FN void open_grads(Column<Grad>& column) const {
    kAlignedGrads ? column.load(segment.grad, begin) : column.load_each(segment.grad, begin);
  }
  SQ_FN void open_corrections(Column<i16>& column) const {
    column.load(segment.corrections, begin);
  }
  template <class T>
  SQ_FN void open(int slot, Column<T>& column) const {
    column.load(segment.state[slot].values, begin);
  }

  static SQ_FN bool suits(const Segment& segment) {
    u64 addresses = u64(segment.weight) | (kAlignedGrads ? u64(segment.grad) : 0);
    if (kCorrected) addresses |= u64(segment.corrections);
    SQ_UNROLL
    for (int slot = 0; slot < kColumns; ++slot) addresses |= u64(segment.state[slot].values);
    return !segment.weight_strides && !segment.grad_strides && addresses % 16 == 0;
  }
};

// A short or strided tile, or one of misaligned weights, an element at a time. Past the end it
// reads zero state.
struct GuardedBlock : LaneView {
  const Table& table;
  int remaining;  // elements of the chunk from this lane's first on

  template <class T>
  struct Column {
    const GuardedBlock* block;
    void* const* base;   // read again at each use, which saves registers
    const i64* strides;  // a word of the segment, or null for state, which is always dense
    T values[kPerLane];

    SQ_FN void load(T padding) {
      SQ_UNROLL
      for (T& value : values) value = padding;
      each_element([](T& value, const T& element) { value = element; });
    }
    SQ_FN auto get(int j) const { return widen(values[j]); }
    template <class Value>
    SQ_FN void set(int j, Value value) {
      narrow(values[j], value);
    }
    SQ_FN void flush() {
      each_element([](T& value, T& element) { element = value; });
    }

    // Calls visit(value, its place in memory) for the elements that exist.
    template <class Visit>
    SQ_FN void each_element(Visit visit) {
      T* data = in_global(static_cast<T*>(*base));
      if (!strides || !*strides) {
        SQ_UNROLL
        for (int j = 0; j < kPerLane; ++j)
          if (block->holds(j)) visit(values[j], (data + block->begin)[spread(j)]);
        return;
      }
      // Unrolled, the 64-bit index arithmetic would spill registers. Registers cannot be indexed by
      // j, so the values rotate past the first.
      SQ_ROLLED
      for (int j = 0; j < kPerLane; ++j) {
        const i64 index = block->segment.first + block->begin + spread(j);
        T value = values[0];
        if (block->holds(j)) visit(value, data[block->table.strides(*strides)->offset(index)]);
        SQ_UNROLL
        for (int i = 1; i < kPerLane; ++i) values[i - 1] = values[i];
        values[kPerLane - 1] = value;
      }
    }
  };

  SQ_FN bool holds(int j) const { return spread(j) < remaining; }

  SQ_FN void open_weights(Column<Weight>& column) const {
    column = {this, &segment.weight, &segment.weight_strides, {}};
    column.load({});
  }
  SQ_FN void open_grads(Column<Grad>& column) const {
    column = {this, &segment.grad, &segment.grad_strides, {}};
    column.load({});
  }
  SQ_FN void open_corrections(Column<i16>& column) const {
    column = {this, &segment.corrections, nullptr, {}};
    column.load(0);
  }
  template <class T>
  SQ_FN void open(int slot, Column<T>& column) const {
    column = {this, &segment.state[slot].values, nullptr, {}};
    column.load(T(Codec::zero(Rule::is_signed(slot))));
  }

  // A lane past the end has only zero codes to decode, which any scale will do for.
  SQ_FN Codec::Scale scale(int slot) const { return holds(0) ? LaneView::scale(slot) : 0; }
  SQ_FN void set_scale(int slot, Codec::Scale scale) const {
    LaneView::set_scale(slot, scale, holds(0));
  }
};

}  // namespace sq
