// The CPU's entry point for compression.
#include "cpu/memory.h"
#include "cpu/threads.h"

// After the vocabulary that it is written in.
#include "packets.h"

namespace sq {
namespace {

constexpr int kRegisters = kPacketValues / kLanes, kPerScale = kScaledTogether / kLanes;
constexpr int kScales = kPacketValues / kScaledTogether;

// With `before`, it encodes the change since then and takes that change back.
SQ_FN void encode_packet(Value* values, const Value* before, Packet& packet, u32 first_noise) {
  F exact[kRegisters];
  float to_square[kScales];
  for (int block = 0; block < kScales; ++block) {
    U largest = splat(0u);
    SQ_UNROLL
    for (int j = block * kPerScale; j < (block + 1) * kPerScale; ++j) {
      exact[j] = load(values + j * kLanes);
      if (before) exact[j] = change(exact[j], load(before + j * kLanes));
      largest = max(largest, finite_magnitude(exact[j]));
    }
    packet.scales[block] = scale_for(fold(largest, [](auto a, auto b) { return max(a, b); }));
    to_square[block] = divide(kTop, scale_value(packet.scales[block]));
  }
  if (before) __builtin_memcpy(values, before, kPacketValues * sizeof(Value));

  U noise = each_lane<U>([](int lane) { return u32(lane) * kIndexStride; }) + first_noise;
  for (int first = 0; first < kRegisters; first += 4) {
    I codes[4];
    SQ_UNROLL
    for (int part = 0; part < 4; ++part, noise += kLanes * kIndexStride)
      codes[part] = encode(exact[first + part], to_square[(first + part) / kPerScale], noise);
    store_codes(packet.codes + first * kLanes, codes);
  }
}

SQ_FN void decode_packet(const Task& task, const Packet* packet, Value* values, float per_scale) {
  for (int block = 0; block < kScales; ++block) {
    F sums[kPerScale] = {};
    for (i64 source = 0; source < task.sources; ++source) {
      const Packet& theirs = packet[source * task.source_stride];
      const float unit = scale_value(theirs.scales[block]) * per_scale;
      SQ_UNROLL
      for (int j = 0; j < kPerScale; ++j)
        sums[j] += decode(load(theirs.codes + (block * kPerScale + j) * kLanes), unit);
    }
    SQ_UNROLL
    for (int j = 0; j < kPerScale; ++j) {
      Value* at = values + (block * kPerScale + j) * kLanes;
      store(at, task.pass == kAdd ? load(at) + sums[j] : sums[j]);
    }
  }
}

void run_chunk(const Task& task, i64 chunk) {
  const Row& row = task.rows[task.row_of(chunk)];
  const i64 begin = (chunk - row.chunks_before) * kChunk, end = min(begin + kChunk, row.count);
  const u32 first_noise = task.first_noise(row);
  const float per_scale = task.unit_per_scale();
  for (i64 index = begin; index < end; index += kPacketValues) {
    const i64 place = row.first_packet + index / kPacketValues;
    Value* values = row.values ? row.values + index : nullptr;
    const Value* before = task.before ? task.before + place * kPacketValues : nullptr;

    // A short packet goes through buffers that are padded with zeros.
    Value staged[2][kPacketValues];
    const u64 bytes = min<i64>(end - index, kPacketValues) * sizeof(Value);
    const bool is_staged = !values || bytes < sizeof staged[0];
    if (is_staged) {
      __builtin_memset(staged, 0, sizeof staged);
      if (values) __builtin_memcpy(staged[0], values, bytes);
      if (before) before = static_cast<Value*>(__builtin_memcpy(staged[1], before, bytes));
    }
    Value* dense = is_staged ? staged[0] : values;
    if (task.pass >= kMean) {
      decode_packet(task, task.packets + place, dense, per_scale);
    } else {
      encode_packet(dense, before, task.packets[place], first_noise + u32(index) * kIndexStride);
    }
    if (is_staged && task.pass != kEncode) __builtin_memcpy(values, dense, bytes);
  }
}

struct Job {
  const Task& task;
  i64 chunks;
  alignas(64) i64 next;
};

void work(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  const FlushDenormals flush;
  for (i64 chunk; (chunk = __atomic_fetch_add(&job.next, 1, __ATOMIC_RELAXED)) < job.chunks;)
    run_chunk(job.task, chunk);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void shardq8_packets(const Task* task, i64 chunks,
                                                                       int threads,
                                                                       ThreadPool pool) {
  Job job{*task, chunks, 0};
  run_on_threads<work>(&job, threads, pool);
}

}  // namespace sq
