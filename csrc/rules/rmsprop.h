// RMSprop. The specification is shardq8/rules/rmsprop.py.
#pragma once

#include "rules/base.h"

namespace sq {

// One template argument, since NVRTC would split a definition with a comma in it.
enum RmspropOption { kWithMomentum = 1, kCentered = 2 };

template <int kOptions>
struct Rmsprop : Elementwise {
  static constexpr bool kHasBuffer = kOptions & kWithMomentum, kHasMean = kOptions & kCentered;
  static constexpr int kSlots = 1 + kHasBuffer + kHasMean;
  static SQ_FN constexpr bool is_signed(int slot) { return slot > 0; }
  static SQ_FN constexpr int relative_to(int slot) { return kHasMean && slot == 1 ? 0 : -1; }

  struct Scalars {
    float l2, alpha, gain, square_gain, eps, momentum, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64) {
    const double alpha = hyper[0], eps = hyper[1], momentum = hyper[2], l2 = hyper[3];
    return {
        float(l2),  float(alpha),    float(1 - alpha), float((1 - alpha) * (kHasMean ? alpha : 1)),
        float(eps), float(momentum), float(-lr)};
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    grad = with_decay(grad, weight, k.l2);
    F deviation = grad;
    if constexpr (kHasMean) {
      deviation = grad - state[1];
      state[1] = fma(deviation, k.gain, state[1]);
    }
    state[0] = fma(deviation * k.square_gain, deviation, state[0] * k.alpha);
    F direction = divide(grad, root(state[0]) + k.eps);
    if constexpr (kHasBuffer)
      direction = state[kSlots - 1] = fma(state[kSlots - 1], k.momentum, direction);
    return moved(weight, direction, k.step_size);
  }
};

}  // namespace sq
