// The CUDA kernel for compression. A warp takes a packet at a time, and a lane 8 neighbours in it.
#include "cuda/scalar.cuh"

// After the vocabulary that it is written in.
#include "packets.h"

namespace sq {

constexpr int kWarp = 32, kPerLane = kPacketValues / kWarp;
constexpr int kTeam = kScaledTogether / kPerLane;  // lanes that share a scale

// As aligned words, which the compiler moves in one or two instructions.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Words {
  u32 words[kPerLane * sizeof(T) / 4];
};

template <class T>
SQ_FN bool is_whole(const T* at, int count) {
  return count >= kPerLane && u64(at) % alignof(Words<T>) == 0;
}

// Past `count` it gives zeros.
template <class T>
SQ_FN void load(const T* from, int count, T (&to)[kPerLane]) {
  if (is_whole(from, count)) {
    const Words<T> words = *reinterpret_cast<const Words<T>*>(from);
    memcpy(to, &words, sizeof words);
    return;
  }
  SQ_UNROLL
  for (int j = 0; j < kPerLane; ++j) to[j] = j < count ? from[j] : T{};
}

template <class T>
SQ_FN void store(T* to, int count, const T (&from)[kPerLane]) {
  if (is_whole(to, count)) {
    Words<T> words;
    memcpy(&words, from, sizeof words);
    *reinterpret_cast<Words<T>*>(to) = words;
    return;
  }
  SQ_UNROLL
  for (int j = 0; j < kPerLane; ++j)
    if (j < count) to[j] = from[j];
}

SQ_FN void encode_lane(Value* values, const Value* before, int count, Packet& packet, u32 noise) {
  const int lane = threadIdx.x % kWarp;
  Value now[kPerLane], old[kPerLane] = {};
  load(values, count, now);
  if (before) {
    load(before, count, old);
    store(values, count, old);
  }
  F exact[kPerLane];
  U largest = 0;
  SQ_UNROLL
  for (int j = 0; j < kPerLane; ++j) {
    exact[j] = change(widen(now[j]), widen(old[j]));
    largest = max(largest, finite_magnitude(exact[j]));
  }
  SQ_UNROLL
  for (int gap = kTeam / 2; gap; gap /= 2)
    largest = max(largest, __shfl_xor_sync(~0u, largest, gap));
  const u16 scale = scale_for(largest);
  if (lane % kTeam == 0) packet.scales[lane / kTeam] = scale;

  const float to_square = kTop / scale_value(scale);  // the fast division fails above 2^126
  i8 codes[kPerLane];
  SQ_UNROLL
  for (int j = 0; j < kPerLane; ++j)
    narrow(codes[j], encode(exact[j], to_square, noise + j * kIndexStride));
  store(packet.codes + lane * kPerLane, kPerLane, codes);
}

SQ_FN void decode_lane(const Task& task, const Packet* packet, Value* values, int count,
                       float per_scale) {
  const int lane = threadIdx.x % kWarp;
  F sums[kPerLane] = {};
  for (i64 source = 0; source < task.sources; ++source, packet += task.source_stride) {
    i8 codes[kPerLane];
    load(packet->codes + lane * kPerLane, kPerLane, codes);
    const float unit = scale_value(packet->scales[lane / kTeam]) * per_scale;
    SQ_UNROLL
    for (int j = 0; j < kPerLane; ++j) sums[j] += decode(widen(codes[j]), unit);
  }
  Value result[kPerLane];
  load(values, task.pass == kAdd ? count : 0, result);
  SQ_UNROLL
  for (int j = 0; j < kPerLane; ++j) narrow(result[j], widen(result[j]) + sums[j]);
  store(values, count, result);
}

extern "C" __global__ void __launch_bounds__(SQ_THREADS) shardq8_packets(const Task task) {
  const Row row = task.rows[task.row_of(blockIdx.x)];
  const i64 begin = (blockIdx.x - row.chunks_before) * kChunk;
  const int length = int(min<i64>(kChunk, row.count - begin));
  const u32 first_noise = task.first_noise(row);
  const float per_scale = task.unit_per_scale();
  // The same for a whole warp, so the shuffles never lack a lane.
  SQ_ROLLED
  for (int tile = threadIdx.x / kWarp * kPacketValues; tile < length;
       tile += SQ_THREADS / kWarp * kPacketValues) {
    const int start = tile + threadIdx.x % kWarp * kPerLane;
    const int count = row.values ? length - start : 0;
    const i64 index = begin + start;
    Packet* packet = task.packets + row.first_packet + (begin + tile) / kPacketValues;
    if (task.pass >= kMean) {
      decode_lane(task, packet, row.values + index, count, per_scale);
    } else {
      const i64 place = row.first_packet * kPacketValues + index;
      encode_lane(row.values + index, task.before ? task.before + place : nullptr, count, *packet,
                  first_noise + u32(index) * kIndexStride);
    }
  }
}

}  // namespace sq
