// The CUDA kernels. One launch prepares a table, and one takes any range of its chunks.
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

// Thread blocks on a multiprocessor. Eight get 64 registers a thread, and four get 128. A variant
// that holds more values at once gives up as many blocks as it takes not to spill.
constexpr int kGivenUp =
    (Codec::kPacked || kCorrected) + 2 * kSame<Codec, Dynamic> + 3 * (Rule::kSlots > 2);
constexpr int kResident = kGivenUp < 4 ? 8 - kGivenUp : 4;
static_assert(kThreads == 128, "kResident counts blocks of this size");

// Calls visit(block, prepared) for this warp's tiles of this thread block's chunk.
template <class Visit>
SQ_FN void each_tile(const Table& table, i64 row, i64 chunk, Visit visit) {
  const Segment& segment = table.segment(row);
  const i64 chunk_begin = (chunk - segment.chunks_before) * kChunk;
  const int length = int(min<i64>(kChunk, segment.count - chunk_begin));
  // The same for a whole warp, so the shuffles never lack a lane.
  int tile = threadIdx.x / kWarp * kTile;

  if (DenseBlock<false>::suits(segment)) {
    const Prepared<Rule> prepared = table.prepared<Rule>(row);
    if (DenseBlock<true>::suits(segment)) {
      SQ_ROLLED
      for (; tile + kTile <= length; tile += kSweep)
        visit(DenseBlock<true>{{segment, chunk_begin + (tile + lane_start())}}, prepared);
    } else {
      SQ_ROLLED
      for (; tile + kTile <= length; tile += kSweep)
        visit(DenseBlock<false>{{segment, chunk_begin + (tile + lane_start())}}, prepared);
    }
  }
  SQ_ROLLED
  for (; tile < length; tile += kSweep) {
    const int start = tile + lane_start();
    const GuardedBlock block{{segment, chunk_begin + start}, table, length - start};
    visit(block, table.prepared<Rule>(row));
  }
}

// A warp's part of the census. It stays in registers until the warp has taken its last tile,
// because atomics on the few addresses of one parameter's norms run one after another.
struct Tally {
  // Lane p holds digit p of a sum of squares.
  struct Digits {
    static_assert(kDigits <= kWarp && kTile <= 256, "a tile's digits must add up within 32 bits");
    u64 own;

    static SQ_FN u32 largest(U x) { return LaneView::largest<kWarp>(x); }
    SQ_FN void add(u32 place, U amounts) {
      const u32 sum = LaneView::total<kWarp>(amounts);
      own += threadIdx.x % kWarp == place ? sum : 0;
    }
    SQ_FN void add_to(u64* digits) const {
      if (own) atomicAdd(digits + threadIdx.x % kWarp, own);
    }
  };

  U largest_grad;
  Digits weight, direction;

  SQ_FN void add_to(Census& census, i64 parameter) const {
    if (Digits::largest(largest_grad) >= kInfinityBits && threadIdx.x % kWarp == 0)
      atomicAdd(&census.nonfinite, u64(1));
    if constexpr (Rule::kLayerwise) {
      weight.add_to(census.norms(parameter).weight);
      direction.add_to(census.norms(parameter).direction);
    }
  }
};

// One thread per segment. It is a launch of its own because every warp must see the new step.
extern "C" __global__ void shardq8_prepare(i64* words, i64 segments, i64 scratch) {
  const i64 row = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (row < segments) prepare_segment<Rule>({words, segments, scratch}, row);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    shardq8_step(i64* words, i64 segments, i64 scratch, i64 first_chunk) {
  const Table table{words, segments, scratch};
  const i64 chunk = first_chunk + blockIdx.x, row = table.row_of(chunk);
  if (table.prepared<Rule>(row).skipped) return;
  each_tile(table, row, chunk,
            [](const auto& block, const auto& scalars) { step_block(block, scalars); });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    shardq8_measure(i64* words, i64 segments, i64 scratch, i64 first_chunk) {
  const Table table{words, segments, scratch};
  const i64 chunk = first_chunk + blockIdx.x, row = table.row_of(chunk);
  Tally tally{};
  each_tile(table, row, chunk,
            [&](const auto& block, const auto& scalars) { measure_block(block, scalars, tally); });
  tally.add_to(*LaneView::in_global(table.controls().census), table.segment(row).parameter);
}

// A graph keeps a copy of a kernel's arguments, so under capture the table travels in them.
struct Parcel {
  i64* destination;
  i64 count;
  i64 words[SQ_PARCEL];
};

extern "C" __global__ void shardq8_deliver(Parcel parcel) {
  for (int i = threadIdx.x; i < parcel.count; i += kThreads)
    parcel.destination[i] = parcel.words[i];
}

}  // namespace sq
