// Muon's momentum, and its change of the weights. The specification is shardq8/rules/muon.py.
#pragma once

#include "rules/base.h"

namespace sq {

struct Muon : Elementwise {
  static constexpr int kSlots = 1;
  static SQ_FN constexpr bool is_signed(int) { return true; }

  struct Scalars {
    float gain, look_ahead;
  };

  // Rounded as in torch's lerp, since Newton-Schulz amplifies the last bit.
  static SQ_FN Scalars prepare(double, const double* hyper, i64) {
    const double momentum = hyper[0], nesterov = hyper[1];
    return {float(1 - momentum), nesterov ? float(momentum) - 1.0f : 0.0f};
  }

  static SQ_FN F update(F, F grad, F* state, const Scalars& k) {
    F& buffer = state[0];
    buffer = fma(grad - buffer, k.gain, buffer);
    return fma(buffer - grad, k.look_ahead, buffer);
  }
};

struct MuonWeights : Elementwise {
  static constexpr int kSlots = 0;
  static SQ_FN constexpr bool is_signed(int) { return true; }

  struct Scalars {
    float shrink, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64) {
    const double decay = hyper[0], lr_factor = hyper[1];
    return {float(1 - lr * decay), float(-lr * lr_factor)};
  }

  static SQ_FN F update(F weight, F direction, F*, const Scalars& k) {
    return moved(weight, direction, k.step_size, k.shrink);
  }
};

}  // namespace sq
