// The CPU kernel's entry point. Threads take chunks from a shared counter, and a block's result
// never depends on who computes it.
#include "cpu/adam_passes.h"
#include "cpu/batch.h"
#include "cpu/block.h"
#include "cpu/threads.h"

namespace sq {
namespace {

constexpr i64 kChunk = SQ_CHUNK;
constexpr int kBlock = CpuBlock::kSize;
static_assert(kChunk % kBlock == 0, "chunks hold whole blocks");

// An update keeps the divider busy, and encoding the other units. A processor does not look far
// enough ahead to overlap them, so each block is encoded in the midst of the next one's update.
template <class Block>
SQ_FN void step_overlapped(Block block, i64 blocks, const Prepared<Rule>& prepared) {
  constexpr int kValues = Block::kValues, kWait = 3;  // values that pass while scales are chosen
  auto earlier = update_block(block, prepared, [](int) {});
  for (Block next = block; --blocks; block = next) {
    const auto encode_some = [&](int j) __attribute__((always_inline)) {
      const int first = max(j - kWait, 0) * kValues / (kValues - kWait);
      const int stop = max(j + 1 - kWait, 0) * kValues / (kValues - kWait);
      SQ_UNROLL
      for (int slot = 0; slot < Rule::kSlots; ++slot) {
        if (j == 0) earlier.choose_scale(block, slot, prepared.state_phase);
        SQ_UNROLL
        for (int value = 0; value < kValues; ++value)
          if (first <= value && value < stop)
            earlier.encode(block, slot, value, prepared.state_phase);
        if (j == kValues - 1) earlier.flush(slot);
      }
    };
    next.advance();
    next.prefetch();
    const auto updated = update_block(next, prepared, encode_some);
    earlier = updated;
  }
  encode_block(block, earlier, prepared.state_phase);
}

// Tails and strided tensors come here too, and so get the same bits as the rest.
template <class Block>
__attribute__((noinline)) void step_blocks(const Block& start, i64 blocks,
                                           const Prepared<Rule>& shared) {
  // Local copies, which the compiler knows that no store can change.
  const Prepared<Rule> prepared = shared;
  Block block = start;
  if constexpr (Block::kScales > 1) {
    step_batches<Codec>(block, blocks, prepared);
  } else if constexpr (Block::kValues <= 8) {  // with more, two blocks overflow the registers
    if (blocks) step_overlapped(block, blocks, prepared);
  } else {
    for (; blocks > 0; --blocks, block.advance()) {
      block.prefetch();
      step_block(block, prepared);
    }
  }
}

// A chunk's part of the census. Threads would fight over the shared one.
struct Tally {
  struct Digits {
    u64 sums[kDigits];

    static SQ_FN u32 largest(U x) { return CpuBlock::largest(x); }
    SQ_FN void add(u32 place, U amounts) { sums[place] += CpuBlock::total(amounts); }
  };

  U largest_grad;
  Digits weight, direction;

  void add_to(Census& census, i64 parameter) const {
    const auto add = [](u64& counter, u64 amount) {
      if (amount) __atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED);
    };
    add(census.nonfinite, Digits::largest(largest_grad) >= kInfinityBits);
    for (int place = 0; Rule::kLayerwise && place < kDigits; ++place) {
      add(census.norms(parameter).weight[place], weight.sums[place]);
      add(census.norms(parameter).direction[place], direction.sums[place]);
    }
  }
};

__attribute__((noinline)) void measure_blocks(CpuBlock block, i64 blocks,
                                              const Prepared<Rule>& prepared, Tally& tally) {
  for (; blocks > 0; --blocks, block.advance()) {
    Rule::kLayerwise ? block.prefetch() : block.prefetch_after(block.grads);
    measure_block(block, prepared, tally);
  }
}

// Measures into `tally` if there is one, and otherwise steps.
template <class Rule>
void run_blocks(const CpuBlock& start, i64 blocks, const Prepared<Rule>& prepared, Tally* tally) {
  if (tally) return measure_blocks(start, blocks, prepared, *tally);
#if SQ_LANES >= 8
  if constexpr (passes::kSuitsVariant) {
    const auto step_rare = [&](CpuBlock block) { step_blocks(block, 1, prepared); };
    if (passes::is_ordinary(prepared.scalars))
      return passes::step_blocks(start, blocks, prepared, step_rare);
  }
#endif
  step_blocks(start, blocks, prepared);
}

// Calls visit(i, offset in memory) for `count` elements of a segment, from its element `begin`.
template <class Visit>
void walk(const Segment& segment, const Strides* strides, i64 begin, int count, Visit visit) {
  if (!strides) {
    for (int i = 0; i < count; ++i) visit(i, begin + i);
    return;
  }
  // An odometer: one division per dimension and block, not per element.
  i64 digits[64], index = segment.first + begin, offset = strides->offset(index);
  for (int dim = 0; dim < strides->dims; index /= strides->size(dim++))
    digits[dim] = index % strides->size(dim);
  for (int i = 0; i < count; ++i) {
    visit(i, offset);
    for (int dim = 0; dim < strides->dims; ++dim) {
      offset += strides->stride(dim);
      if (++digits[dim] < strides->size(dim)) break;
      offset -= strides->stride(dim) * strides->size(dim);
      digits[dim] = 0;
    }
  }
}

// Finds the state of the block at `begin`. The caller finds the weights and gradients.
CpuBlock block_at(const Segment& segment, i64 begin) {
  CpuBlock block{};
  block.first = u32(segment.first + begin);
  if (kCorrected) block.corrections = static_cast<i16*>(segment.corrections) + begin;
  for (int slot = 0; slot < Rule::kSlots; ++slot) {
    const auto& [values, scales] = segment.state[slot];
    if (slot < kColumns) block.values[slot] = static_cast<Codec::Value*>(values) + begin;
    if (Codec::kScaled)
      block.scales[slot] = static_cast<Codec::Scale*>(scales) + begin / Codec::kBlock;
  }
  return block;
}

// A short or strided block goes through dense buffers, padded with zero state.
void run_staged(const Table& table, i64 row, i64 begin, int count, Tally* tally) {
  const Segment& segment = table.segment(row);
  const Strides* weight_strides = table.strides(segment.weight_strides);
  Weight *weight = static_cast<Weight*>(segment.weight), weights[kBlock] = {};
  Grad *grad = static_cast<Grad*>(segment.grad), grads[kBlock] = {};
  Codec::Value values[kMaxSlots][kBlock];
  Codec::Scale scales[kMaxSlots][CpuBlock::kScales] = {};
  i16 corrections[kBlock] = {};
  const int bytes = count * sizeof(Codec::Value);
  const int scale_bytes = (count + Codec::kBlock - 1) / Codec::kBlock * sizeof(Codec::Scale);

  const CpuBlock real = block_at(segment, begin);
  CpuBlock staged = real;
  staged.weights = weights;
  staged.grads = grads;
  staged.corrections = corrections;
  if (kCorrected) __builtin_memcpy(corrections, real.corrections, count * sizeof(i16));
  walk(segment, weight_strides, begin, count, [&](int i, i64 at) { weights[i] = weight[at]; });
  walk(segment, table.strides(segment.grad_strides), begin, count,
       [&](int i, i64 at) { grads[i] = grad[at]; });
  for (int slot = 0; Codec::kScaled && slot < Rule::kSlots; ++slot) {
    staged.scales[slot] = scales[slot];
    __builtin_memcpy(scales[slot], real.scales[slot], scale_bytes);
  }
  for (int slot = 0; slot < kColumns; ++slot) {
    staged.values[slot] = values[slot];
    __builtin_memcpy(values[slot], real.values[slot], bytes);
    for (int i = count; i < kBlock; ++i) values[slot][i] = Codec::zero(Rule::is_signed(slot));
  }

  run_blocks(staged, 1, table.prepared<Rule>(row), tally);
  if (tally) return;

  if (kCorrected) __builtin_memcpy(real.corrections, corrections, count * sizeof(i16));
  walk(segment, weight_strides, begin, count, [&](int i, i64 at) { weight[at] = weights[i]; });
  for (int slot = 0; Codec::kScaled && slot < Rule::kSlots; ++slot)
    __builtin_memcpy(real.scales[slot], scales[slot], scale_bytes);
  for (int slot = 0; slot < kColumns; ++slot)
    __builtin_memcpy(real.values[slot], values[slot], bytes);
}

void run_chunk(const Table& table, i64 row, i64 chunk, Tally* tally) {
  const Segment& segment = table.segment(row);
  i64 begin = (chunk - segment.chunks_before) * kChunk;
  const i64 end = min(begin + kChunk, segment.count);

  if (!segment.weight_strides && !segment.grad_strides) {
    CpuBlock block = block_at(segment, begin);
    block.weights = static_cast<Weight*>(segment.weight) + begin;
    block.grads = static_cast<Grad*>(segment.grad) + begin;
    const i64 blocks = (end - begin) / kBlock;
    run_blocks(block, blocks, table.prepared<Rule>(row), tally);
    begin += blocks * kBlock;
  }
  for (; begin < end; begin += kBlock)
    run_staged(table, row, begin, int(min<i64>(kBlock, end - begin)), tally);
}

void take_chunk(const Table& table, i64 chunk) {
  const i64 row = table.row_of(chunk);
  if (table.controls().measuring) {
    Tally tally{};
    run_chunk(table, row, chunk, &tally);
    tally.add_to(*table.controls().census, table.segment(row).parameter);
  } else if (!table.prepared<Rule>(row).skipped) {
    run_chunk(table, row, chunk, nullptr);
  }
}

struct Job {
  Table table;
  i64 end;
  i64 turn;  // chunks that a thread takes at once
  alignas(64) i64 next_chunk;
};

void work(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  const FlushDenormals flush;
  // Neighbouring chunks tend to be neighbours in memory, which prefetching runs on into.
  for (i64 first;
       (first = __atomic_fetch_add(&job.next_chunk, job.turn, __ATOMIC_RELAXED)) < job.end;)
    for (i64 chunk = first; chunk < min(first + job.turn, job.end); ++chunk)
      take_chunk(job.table, chunk);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void shardq8_prepare(i64* words, i64 segments,
                                                                       i64 scratch) {
  const Table table{words, segments, scratch};
  for (i64 row = 0; row < segments; ++row) __builtin_prefetch(table.segment(row).step);
  for (i64 row = 0; row < segments; ++row) prepare_segment<Rule>(table, row);
}

// Takes the chunks from `begin` to `end` of a prepared table.
extern "C" __attribute__((visibility("default"))) void shardq8_step(i64* words, i64 segments,
                                                                    i64 scratch, i64 begin, i64 end,
                                                                    int threads, ThreadPool pool) {
  const i64 turn = min<i64>(1 + (end - begin) / (32 * max(threads, 1)), 16);
  Job job{{words, segments, scratch}, end, turn, begin};
  run_on_threads<work>(&job, threads, pool);
}

}  // namespace sq
