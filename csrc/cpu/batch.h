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

  SQ_FN void set(const Fields& fields) { write(words, fields); }
  // One block's fields, in all lanes.
  SQ_FN Fields operator[](int block) const {
    U spread[kFields];
    SQ_UNROLL
    for (int field = 0; field < kFields; ++field) spread[field] = splat(words[field][block]);
    return read<Fields>(spread);
  }
};

template <class Format>
class Batch {
  using Kept = typename Format::Kept;
  using Range = typename Format::Range;
  using Decoder = typename Format::Decoder;
  using Encoder = typename Format::Encoder;
  static constexpr int kPerBlock = Format::kBlock / kLanes;

 public:
  // Whole blocks, and whole stores of codes.
  static constexpr int kPerTurn = kPerBlock < 4 ? 4 : kPerBlock;

  SQ_FN void open(const CpuBlock& batch) {
    decoders_.set(Decoder::from(load(batch.scales[0]), load(batch.scales[1])));
  }

  SQ_FN void update(const CpuBlock& batch, unsigned turn, const Prepared<Rule>& prepared) {
    Weights<CpuBlock> weights(batch);
    SQ_UNROLL
    for (int part = 0; part < kPerTurn / kPerBlock; ++part) {
    const int block = turn * (kPerTurn / kPerBlock) + part;
    const Decoder decoder = decoders_[block];
    Range range;
    SQ_UNROLL
    for (int i = 0; i < kPerBlock; ++i) {
      const int j = block * kPerBlock + i;
      F state[kMaxSlots];
      decoder.decode(load(batch.values[0] + j * kLanes), state);
      const F grad = load(batch.grads + j * kLanes) * prepared.grad_factor;
      const F updated = Rule::update(weights.get(j), grad, state, prepared.scalars);
      weights.set(j, updated, batch.noise(j, kWeightIndexStride, prepared.weight_phase));
      const Kept kept = Kept::template of<Rule>(state);
      kept_[j] = kept;
      range = i ? range.with(Range::of(kept)) : Range::of(kept);
    }
    ranges_[block] = range;
    }
  }

  SQ_FN void choose_scales(const CpuBlock& batch, u32 phase) {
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

  SQ_FN void encode(const CpuBlock& batch, unsigned turn) const {
    CpuBlock::Column<typename Format::Value> codes;
    batch.open(0, codes);
    SQ_UNROLL
    for (int i = 0; i < kPerTurn; ++i) {
      const int j = turn * kPerTurn + i;
      codes.set(j, encoders_[turn * (kPerTurn / kPerBlock) + i / kPerBlock].encode(kept_[j]));
    }
  }

 private:
  Kept kept_[CpuBlock::kValues];
  Range ranges_[kLanes];
  ByBlock<Decoder> decoders_;
  ByBlock<Encoder> encoders_;
};

template <class Format, class Block>
SQ_FN void step_batches(Block block, i64 batches, const Prepared<Rule>& prepared) {
  constexpr unsigned kTurns = CpuBlock::kValues / Batch<Format>::kPerTurn;
  Batch<Format> batch;
  for (; batches > 0; --batches, block.advance()) {
    block.prefetch();
    batch.open(block);
    SQ_ROLLED
    for (unsigned turn = 0; turn < kTurns; ++turn) batch.update(block, turn, prepared);
    batch.choose_scales(block, prepared.state_phase);
    SQ_ROLLED
    for (unsigned turn = 0; turn < kTurns; ++turn) batch.encode(block, turn);
  }
}

}  // namespace sq
