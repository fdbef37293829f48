// The table that describes one call to a kernel. shardq8/kernels/table.py writes it.
//
// It is an array of 64-bit words: a row per segment, then the hyperparameters and strides that
// the rows refer to by word offset, then the Controls, then scratch space for one `Prepared` per
// segment.
#pragma once

#include "census.h"

namespace sq {

// A run of whole blocks of one parameter, in row-major order. It may be empty.
struct Segment {
  // Dense tensors point at the run's first element, strided ones at the parameter's.
  void* weight;
  void* grad;
  i64 weight_strides;  // offset of a Strides, or 0 if dense
  i64 grad_strides;
  i64 hyper;          // offset of a Hyper
  i64 chunks_before;  // units of work in all earlier segments
  i64 first;          // index of the run's first element in the whole parameter
  i64 count;
  i64 seed;  // tells the rounding noise of parameters, and of their optimizers, apart
  i64* step;
  struct {
    void* values;  // codes, or fp32 values
    void* scales;
  } state[kMaxSlots];
  void* corrections;
  i64 parameter;  // its place in the census
};
static_assert(sizeof(Segment) == 18 * 8, "keep in step with table.py");

struct Hyper {
  const float* device_lr;  // if set, replaces `lr`, so that the host need not read it back
  double grad_sign;        // -1 to maximize
  double lr;
  // The rule's own hyperparameters follow.
  SQ_FN const double* rest() const { return &lr + 1; }
};

// What holds for a whole call. The pointers may be null, and are to the device's memory.
struct Controls {
  const float* clip;        // multiplies the gradients
  const float* loss_scale;  // divides them
  const float* found_inf;   // skips the step unless it is zero
  Census* census;
  i64 skips_nonfinite;
  i64 measuring;  // this call fills the census, and takes no step
};

// Maps a row-major index to an offset in memory.
struct Strides {
  i64 dims;
  // The dimensions follow, innermost first.
  struct Dim {
    i64 size, stride;
    u64 multiplier, shift;  // divide by `size`, for which a GPU has no instruction
  };
  SQ_FN const Dim& dim(int which) const { return reinterpret_cast<const Dim*>(&dims + 1)[which]; }
  SQ_FN i64 size(int which) const { return dim(which).size; }
  SQ_FN i64 stride(int which) const { return dim(which).stride; }

  SQ_FN i64 offset(i64 index) const {
    i64 offset = 0;
    SQ_ROLLED
    for (int which = 0; which < int(dims); ++which) {
      const Dim& inner = dim(which);
      const i64 outer = (multiply_high(index, inner.multiplier) + index) >> inner.shift;
      offset += (index - outer * inner.size) * inner.stride;
      index = outer;
    }
    return offset;
  }
};

// What is the same for every element of a segment during one step.
template <class Rule>
struct Prepared {
  typename Rule::Scalars scalars;
  float grad_factor;
  u32 state_phase;
  u32 weight_phase;
  bool skipped;
};
constexpr int kPreparedBytes = 64;

struct Table {
  i64* words;
  i64 segments;
  i64 scratch;  // offset of the Prepared array

  SQ_FN const Segment& segment(i64 row) const { return at<Segment>(0)[row]; }
  SQ_FN const Controls& controls() const { return at<Controls>(scratch)[-1]; }
  SQ_FN const Strides* strides(i64 offset) const { return offset ? at<Strides>(offset) : nullptr; }

  template <class Rule>
  SQ_FN Prepared<Rule>& prepared(i64 row) const {
    static_assert(sizeof(Prepared<Rule>) <= kPreparedBytes, "keep in step with table.py");
    return at<Prepared<Rule>>(scratch)[row];
  }

  // The last row that starts at or before `chunk`, which passes over empty segments.
  SQ_FN i64 row_of(i64 chunk) const {
    i64 low = 0, high = segments;
    while (high - low > 1) {
      const i64 middle = (low + high) >> 1;
      (segment(middle).chunks_before <= chunk ? low : high) = middle;
    }
    return low;
  }

  template <class T>
  SQ_FN T* at(i64 offset) const {
    return reinterpret_cast<T*>(words + offset);
  }
};

}  // namespace sq
