// The optimizer step on one block, for every device.
//
// Include a device's vocabulary first (cpu/simd.h or cuda/scalar.cuh). It defines F, I and U: a
// SIMD register of floats or integers on a CPU, and one number on a GPU. A device's Block hands
// each thread kValues of them, and reduces over all the threads that share the block.
#pragma once

#include "codecs/dynamic.h"
#include "codecs/fp32.h"
#include "codecs/lattice.h"
#include "rounding.h"
#include "rules/adam.h"
#include "table.h"

namespace sq {

// The variant to build, chosen on the command line.
using Rule = SQ_RULE;
using Codec = SQ_CODEC;
using Weight = SQ_WEIGHT;
using Grad = SQ_GRAD;
constexpr bool kStochastic = SQ_STOCHASTIC;

// Counts the step, and works out the scalars that depend on it.
SQ_FN void prepare_segment(const Table& table, i64 row) {
  const Segment& segment = table.segment(row);
  const Hyper& hyper = *table.at<Hyper>(segment.hyper);
  const i64 step = ++*segment.step;
  const double lr = hyper.device_lr ? *hyper.device_lr : hyper.lr;
  table.prepared<Rule>(row) = {Rule::prepare(lr, hyper.rest(), step), u32(step) * 0x9E3779B9u,
                               u32(step) * 0x6A09E667u + u32(segment.seed) * 0xBB67AE85u};
}

template <class Block>
SQ_FN void step_block(const Block& block, const Prepared<Rule>& prepared) {
  typename Block::template Column<Weight> weights;
  typename Block::template Column<Grad> grads;
  block.open_weights(weights);
  block.open_grads(grads);
  typename Codec::template State<Rule, Block> stored(block);

  SQ_UNROLL_VALUES
  for (int j = 0; j < Block::kValues; ++j) {
    F state[Rule::kSlots];
    stored.decode(j, state);
    F weight = Rule::update(weights.get(j), grads.get(j), state, prepared.scalars);
    if constexpr (kStochastic) {
      const U noise = block.noise(j, kWeightIndexStride, prepared.weight_phase);
      weight = round_stochastically<Weight>(weight, noise);
    }
    weights.set(j, weight);
    stored.keep(j, state);
  }
  weights.flush();
  stored.encode(block, prepared.state_phase);
}

}  // namespace sq
