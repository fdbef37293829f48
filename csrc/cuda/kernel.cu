// The CUDA kernels. A step is two launches, however many tensors the table holds.
//
// A thread block takes one chunk of one segment, and its warps take turns at the tiles, with no
// shared memory and no barrier. Everything that changes from step to step is read from device
// memory, so the host never waits.
#include "cuda/block.cuh"

namespace sq {

constexpr int kThreads = SQ_THREADS;
constexpr int kChunk = SQ_CHUNK;
constexpr int kSweep = kThreads / kWarp * kTile;
static_assert(kChunk % kSweep == 0 && kThreads % kWarp == 0, "warps take whole tiles");

// One thread per segment. It is a launch of its own because every warp must see the new step.
extern "C" __global__ void shardq8_prepare(i64* words, i64 segments, i64 scratch) {
  const i64 row = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (row < segments) prepare_segment({words, segments, scratch}, row);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    shardq8_step(i64* words, i64 segments, i64 scratch) {
  const Table table{words, segments, scratch};
  const i64 row = table.row_of(blockIdx.x);
  const Segment& segment = table.segment(row);
  const i64 chunk_begin = (blockIdx.x - segment.chunks_before) * kChunk;
  const int length = int(min<i64>(kChunk, segment.count - chunk_begin));
  // The same for a whole warp, so the shuffles below never lack a lane.
  int tile = threadIdx.x / kWarp * kTile;

  if (DenseBlock::suits(segment)) {
    const Prepared<Rule> prepared = table.prepared<Rule>(row);
    SQ_ROLLED
    for (; tile + kTile <= length; tile += kSweep)
      step_block(DenseBlock{{segment, chunk_begin + (tile + lane_start())}}, prepared);
  }
  SQ_ROLLED
  for (; tile < length; tile += kSweep) {
    const int start = tile + lane_start();
    const GuardedBlock block{{segment, chunk_begin + start}, table, length - start};
    step_block(block, table.prepared<Rule>(row));
  }
}

}  // namespace sq
