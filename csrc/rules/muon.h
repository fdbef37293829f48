// Muon's momentum. The specification is shardq8/rules/muon.py.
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

}  // namespace sq
