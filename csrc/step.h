// The optimizer step on one block, for every device.
//
// Include a device's vocabulary first (cpu/simd.h or cuda/scalar.cuh). It defines F, I and U: a
// SIMD register of floats or integers on a CPU, and one number on a GPU. A device's Block hands
// each thread kValues of them, and reduces over all the threads that share the block.
#pragma once

#include "census.h"
#include "codecs/dynamic.h"
#include "codecs/fp32.h"
#include "codecs/lattice.h"
#include "codecs/lattice4.h"
#include "rounding.h"
#include "table.h"

#define SQ_QUOTED(text) #text
#define SQ_PATH(macro) SQ_QUOTED(macro)
#include SQ_PATH(SQ_RULE_HEADER)

namespace sq {

// The variant to build, chosen on the command line.
using Rule = SQ_RULE;
using Codec = SQ_CODEC;
using Weight = SQ_WEIGHT;
using Grad = SQ_GRAD;
constexpr bool kStochastic = SQ_STOCHASTIC;
constexpr bool kCorrected = SQ_CORRECTED;
// The slots that have values of their own. A packed codec keeps all in the first.
constexpr int kColumns = Codec::kPacked ? 1 : Rule::kSlots;

// Works out the scalars of a segment's next step, and counts that step if it is now taken.
template <class Rule>
SQ_FN void prepare_segment(const Table& table, i64 row) {
  const Segment& segment = table.segment(row);
  const Hyper& hyper = *table.at<Hyper>(segment.hyper);
  const Controls& controls = table.controls();
  const i64 step = *segment.step + 1;
  double lr = hyper.device_lr ? *hyper.device_lr : hyper.lr, factor = hyper.grad_sign;
  if (controls.clip) factor *= *controls.clip;
  if (controls.loss_scale) factor /= *controls.loss_scale;

  bool skipped = false;
  if (!controls.measuring) {
    skipped = (controls.found_inf && *controls.found_inf != 0) ||
              (controls.skips_nonfinite && controls.census->nonfinite);
    if (!skipped) *segment.step = step;
    if constexpr (Rule::kLayerwise) {
      const Norms& norms = controls.census->norms(segment.parameter);
      lr *= Rule::trust_ratio(hyper.rest(), norm_of(norms.weight), norm_of(norms.direction));
    }
  }
  const u32 seed_phase = u32(segment.seed) * 0xBB67AE85u + u32(segment.seed >> 32) * 0x9E3779B9u;
  table.prepared<Rule>(row) = {Rule::prepare(lr, hyper.rest(), step), float(factor),
                               u32(step) * 0x9E3779B9u, u32(step) * 0x6A09E667u + seed_phase,
                               skipped};
}

// A block's weights as fp32 numbers, however they are stored.
template <class Block>
class Weights {
 public:
  SQ_FN explicit Weights(const Block& block) {
    block.open_weights(stored_);
    if constexpr (kCorrected) block.open_corrections(corrections_);
  }

  SQ_FN F get(int j) const {
    const F weight = stored_.get(j);
    if constexpr (kCorrected) return corrected<Weight>(weight, corrections_.get(j));
    return weight;
  }

  SQ_FN void set(int j, F exact, U noise) {
    F weight = exact;
    if constexpr (kCorrected) {
      weight = round_stochastically<Weight>(exact, splat(kHalfway));
      corrections_.set(j, correction<Weight>(weight, exact));
    } else if constexpr (kStochastic) {
      weight = round_stochastically<Weight>(exact, noise);
    }
    stored_.set(j, weight);
  }

  SQ_FN void flush() {
    stored_.flush();
    if constexpr (kCorrected) corrections_.flush();
  }

 private:
  typename Block::template Column<Weight> stored_;
  typename Block::template Column<i16> corrections_;
};

// A packed codec rounds so coarsely that the rule must allow for its decoder's slack.
template <class Decoder, class Rule>
SQ_FN F update_weight(const Decoder& decoder, F weight, F grad, F* state,
                      const Prepared<Rule>& prepared) {
  if constexpr (Codec::kPacked) {
    return Rule::cautious_update(weight, grad, state, prepared.scalars, decoder.slack());
  } else {
    return Rule::update(weight, grad, state, prepared.scalars);
  }
}

// Updates a block's weights, and returns its new state, which is still to be encoded. A value is
// put away Block::kLag values later, and meanwhile(j) can fit other work in between.
template <class Block, class Meanwhile>
SQ_FN auto update_block(const Block& block, const Prepared<Rule>& prepared, Meanwhile meanwhile) {
  Weights<Block> weights(block);
  typename Block::template Column<Grad> grads;
  block.open_grads(grads);
  typename Codec::template State<Rule, Block> stored(block);

  F states[Block::kValues][kMaxSlots], updated[Block::kValues];
  SQ_UNROLL_VALUES
  for (int j = 0; j < Block::kValues + Block::kLag; ++j) {
    if (j < Block::kValues) {
      stored.decode(j, states[j]);
      const F grad = grads.get(j) * prepared.grad_factor;
      updated[j] = update_weight(stored, weights.get(j), grad, states[j], prepared);
      meanwhile(j);
    }
    if (const int done = j - Block::kLag; done >= 0) {
      const U noise = block.noise(done, kWeightIndexStride, prepared.weight_phase);
      weights.set(done, updated[done], noise);
      stored.keep(done, states[done]);
    }
  }
  weights.flush();
  return stored;
}

template <class Block, class Stored>
SQ_FN void encode_block(const Block& block, Stored& stored, u32 phase) {
  SQ_UNROLL
  for (int slot = 0; slot < Rule::kSlots; ++slot) {
    stored.choose_scale(block, slot, phase);
    SQ_UNROLL_VALUES
    for (int j = 0; j < Block::kValues; ++j) stored.encode(block, slot, j, phase);
    stored.flush(slot);
  }
}

template <class Block>
SQ_FN void step_block(const Block& block, const Prepared<Rule>& prepared) {
  auto stored = update_block(block, prepared, [](int) {});
  encode_block(block, stored, prepared.state_phase);
}

// Adds a block to a device's Tally, which is its private part of the census. Nothing else changes.
template <class Rule, class Block, class Tally>
SQ_FN void measure_block(const Block& block, const Prepared<Rule>& prepared, Tally& tally) {
  typename Block::template Column<Grad> grads;
  block.open_grads(grads);
  U largest = tally.largest_grad;
  SQ_UNROLL_VALUES
  for (int j = 0; j < Block::kValues; ++j)
    largest = max(largest, bits(grads.get(j) * prepared.grad_factor) & ~kSignBit);
  tally.largest_grad = largest;

  if constexpr (Rule::kLayerwise) {
    const Weights<Block> weights(block);
    const typename Codec::template State<Rule, Block> stored(block);
    F before[Block::kValues], directions[Block::kValues];
    SQ_UNROLL_VALUES
    for (int j = 0; j < Block::kValues; ++j) {
      F state[kMaxSlots];
      stored.decode(j, state);
      before[j] = weights.get(j);
      const F grad = grads.get(j) * prepared.grad_factor;
      directions[j] = Rule::direction(before[j], grad, state, prepared.scalars);
    }
    tally_squares(before, tally.weight);
    tally_squares(directions, tally.direction);
  }
}

}  // namespace sq
