// SGD and LARS. The specification is shardq8/rules/sgd.py.
#pragma once

#include "rules/base.h"

namespace sq {

template <bool kMomentum>
struct Sgd : Elementwise {
  static constexpr int kSlots = kMomentum;
  static SQ_FN constexpr bool is_signed(int) { return true; }

  struct Scalars {
    float l2, momentum, gain, step_size;
    bool nesterov;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double momentum = hyper[0], dampening = hyper[1], nesterov = hyper[2], l2 = hyper[3];
    return {float(l2), float(momentum), float(step == 1 ? 1 : 1 - dampening), float(-lr),
            nesterov != 0};
  }

  static SQ_FN F direction(F weight, F grad, F* state, const Scalars& k) {
    grad = with_decay(grad, weight, k.l2);
    if constexpr (kMomentum) {
      state[0] = fma(grad, k.gain, state[0] * k.momentum);
      grad = k.nesterov ? fma(state[0], k.momentum, grad) : state[0];
    }
    return grad;
  }
  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    return moved(weight, direction(weight, grad, state, k), k.step_size);
  }
};

template <bool kMomentum>
using Lars = Layerwise<Sgd<kMomentum>>;

}  // namespace sq
