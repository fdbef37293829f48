// The step for a codec whose blocks are too short to be worth scalar work. A CpuBlock is then a
// batch of one block per lane, whose scales are all unpacked, and all chosen, at once.
#pragma once

#include "cpu/block.h"

namespace sq {

// A struct of registers, in which each lane belongs to one block.
template <class Fields>
struct ByBlock {
  static constexpr int kFields = sizeof(Fields) / sizeof(U);
  u32 words[kFields][kLanes];

  SQ_FN void set(const Fields& fields) {
    SQ_UNROLL
    for (int field = 0; field < kFields; ++field)
      write(words[field], reinterpret_cast<const U*>(&fields)[field]);
  }
  // One block's fields, in all lanes.
  SQ_FN Fields operator[](int block) const {
    Fields fields;
    SQ_UNROLL
    for (int field = 0; field < kFields; ++field)
      reinterpret_cast<U*>(&fields)[field] = splat(words[field][block]);
    return fields;
  }
};

// Block is a parameter so that builds for other codecs, whose scales differ, compile none of this.
template <class Format, class Block>
class Batch {
  using Kept = typename Format::Kept;
  using Range = typename Format::Range;
  using Decoder = typename Format::Decoder;
  using Encoder = typename Format::Encoder;
  static constexpr int kPerBlock = Format::kBlock / kLanes;

 public:
  // Registers in one turn of a loop: whole blocks, and whole stores of codes.
  static constexpr int kPerTurn = kPerBlock < 4 ? 4 : kPerBlock;

  SQ_FN void open(const Block& batch) {
    decoders_.set(Decoder::from(load(batch.scales[0]), load(batch.scales[1])));
  }

  SQ_FN void update(const Block& batch, unsigned turn, const Prepared<Rule>& prepared) {
    batch.prefetch(turn * kPerTurn * kLanes, kPerTurn * kLanes);  // all at once, they would stall
    Weights<Block> weights(batch);
    F states[kPerTurn][kMaxSlots], updated[kPerTurn];
    SQ_UNROLL
    for (int i = 0; i < kPerTurn; ++i) {
      const int j = turn * kPerTurn + i;
      const Decoder decoder = decoders_[block_of(turn, i)];
      decoder.decode(load(batch.values[0] + j * kLanes), states[i]);
      const F grad = load(batch.grads + j * kLanes) * prepared.grad_factor;
      updated[i] = update_weight(decoder, weights.get(j), grad, states[i], prepared);
    }

    // What waits for the divider comes last, so that it does not hold up the next value's update.
    Range range;
    SQ_UNROLL
    for (int i = 0; i < kPerTurn; ++i) {
      const int j = turn * kPerTurn + i;
      weights.set(j, updated[i], batch.noise(j, kWeightIndexStride, prepared.weight_phase));

      // Structs are stored a field at a time, since GCC would copy them in halves of registers.
      const auto [ratio, point] = Kept::template of<Rule>(states[i]);
      ratios_[j] = ratio, points_[j] = point;
      range.add({ratio, point}, i % kPerBlock == 0);
      if (i % kPerBlock == kPerBlock - 1) {
        Range& whole = ranges_[block_of(turn, i)];
        whole.least_ratio = range.least_ratio, whole.most_ratio = range.most_ratio;
        whole.least_point = range.least_point, whole.most_point = range.most_point;
      }
    }
  }

  SQ_FN void choose_scales(const Block& batch, u32 phase) {
    const auto least = [](auto a, auto b) { return min(a, b); };
    const auto most = [](auto a, auto b) { return max(a, b); };
    const Range range{fold_each([&](int b) { return ranges_[b].least_ratio; }, least),
                      fold_each([&](int b) { return ranges_[b].most_ratio; }, most),
                      fold_each([&](int b) { return ranges_[b].least_point; }, least),
                      fold_each([&](int b) { return ranges_[b].most_point; }, most)};
    constexpr u32 kStride = Format::kIndexStride;
    const U noise = each_lane<U>([](int b) { return u32(b * Format::kBlock) * kStride; });
    U headers[2];
    encoders_.set(Encoder::covering(range, noise + (batch.first * kStride + phase), headers));
    for (int slot = 0; slot < 2; ++slot) store(batch.scales[slot], headers[slot]);
  }

  SQ_FN void encode(const Block& batch, unsigned turn) const {
    typename Block::template Column<typename Format::Value> codes;
    batch.open(0, codes);
    SQ_UNROLL
    for (int i = 0; i < kPerTurn; ++i) {
      const int j = turn * kPerTurn + i;
      codes.set(j, encoders_[block_of(turn, i)].encode({ratios_[j], points_[j]}));
    }
  }

 private:
  static SQ_FN int block_of(unsigned turn, int i) {
    return turn * (kPerTurn / kPerBlock) + i / kPerBlock;
  }

  F ratios_[Block::kValues];
  U points_[Block::kValues];
  Range ranges_[kLanes];
  ByBlock<Decoder> decoders_;
  ByBlock<Encoder> encoders_;
};

// An update keeps the divider busy, and encoding the other units. So each turn of a batch is
// encoded in the midst of the next batch, just before that overwrites what the turn had kept.
template <class Format, class Block>
SQ_FN void step_batches(Block block, i64 batches, const Prepared<Rule>& prepared) {
  constexpr unsigned kTurns = Block::kValues / Batch<Format, Block>::kPerTurn;
  if (!batches) return;
  Batch<Format, Block> batch;
  Block earlier = block;
  for (i64 done = 0; done < batches; ++done, earlier = block, block.advance()) {
    batch.open(block);
    SQ_ROLLED
    for (unsigned turn = 0; turn < kTurns; ++turn) {
      if (done) batch.encode(earlier, turn);
      batch.update(block, turn, prepared);
    }
    batch.choose_scales(block, prepared.state_phase);
  }
  SQ_ROLLED
  for (unsigned turn = 0; turn < kTurns; ++turn) batch.encode(earlier, turn);
}

}  // namespace sq
