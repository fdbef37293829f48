// The CUDA kernels. A step is two launches, however many tensors the table holds.
//
// A thread block takes one chunk of one segment, and its warps take turns at the tiles, with no
// shared memory and no barrier. Everything that changes from step to step is read from device memory, so the host
// never waits.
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

// Out of line, so that its registers do not count against the main loop.
__device__ __noinline__ void step_guarded(Table table, i64 row, i64 begin, i64 end) {
  for (; begin < end; begin += kSweep) {
    const GuardedBlock block{{table.segment(row), begin + lane_start()}, table};
    step_block(block, table.prepared<Rule>(row));
  }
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
    _Pragma("unroll 1") for (; tile + kTile <= length; tile += kSweep)
        step_block(DenseBlock{{segment, chunk_begin + (tile + lane_start())}}, prepared);
  }
  if (tile < length) step_guarded(table, row, chunk_begin + tile, chunk_begin + length);
}

}  // namespace sq
