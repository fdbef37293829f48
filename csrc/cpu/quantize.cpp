// The CPU's entry point for `quantize` and `dequantize`.
#include "cpu/memory.h"
#include "cpu/threads.h"

// After the vocabulary that it is written in.
#include "quantize.h"

namespace sq {
namespace {

constexpr int kGroup = 64;  // the smallest block, so a group has one scale
constexpr i64 kChunk = 1 << 15;

// Returns the largest magnitude's bits, if the pass is to find them.
SQ_FN u32 run_group(const Quantization& task, Value* values, u8* codes, i64 index) {
  U largest = splat(0u);
  for (int first = 0; first < kGroup; first += 4 * kLanes) {
    I found[4] = {};
    SQ_UNROLL
    for (int part = 0; part < 4; ++part) {
      const int at = first + part * kLanes;
      if (task.pass == kFindScales) largest = max(largest, bits(abs(load(values + at))));
      if (task.pass == kEncode) found[part] = task.encode(load(values + at), index);
      if (task.pass == kDecode) store(values + at, task.decode(load(codes + at), index));
    }
    if (task.pass == kEncode) store_codes(codes + first, found);
  }
  return fold(largest, [](auto a, auto b) { return max(a, b); });
}

u32 run_short_group(const Quantization& task, i64 index) {
  const i64 count = task.count - index;
  Value values[kGroup] = {};
  u8 codes[kGroup] = {};
  if (task.pass == kDecode) __builtin_memcpy(codes, task.codes + index, count);
  if (task.pass != kDecode) __builtin_memcpy(values, task.values + index, count * sizeof(Value));
  const u32 largest = run_group(task, values, codes, index);
  if (task.pass == kEncode) __builtin_memcpy(task.codes + index, codes, count);
  if (task.pass == kDecode) __builtin_memcpy(task.values + index, values, count * sizeof(Value));
  return largest;
}

void raise_to(u32& scale, u32 largest) {
  u32 seen = __atomic_load_n(&scale, __ATOMIC_RELAXED);
  while (seen < largest && !__atomic_compare_exchange_n(&scale, &seen, largest, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

struct Job {
  Quantization task;
  alignas(64) i64 next;
};

void work(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  const Quantization task = job.task;
  for (i64 begin; (begin = __atomic_fetch_add(&job.next, kChunk, __ATOMIC_RELAXED)) < task.count;) {
    for (i64 index = begin; index < min(begin + kChunk, task.count); index += kGroup) {
      const u32 largest = index + kGroup <= task.count
                              ? run_group(task, task.values + index, task.codes + index, index)
                              : run_short_group(task, index);
      if (largest) raise_to(task.scale_of(index), largest);
    }
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void shardq8_quantize(const Quantization* task,
                                                                        int threads,
                                                                        ThreadPool pool) {
  Job job{*task, 0};
  run_on_threads<work>(&job, threads, pool);
}

}  // namespace sq
