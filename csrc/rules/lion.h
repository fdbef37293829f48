// Lion. The specification is shardq8/rules/lion.py.
#pragma once

#include "rules/base.h"

namespace sq {

struct Lion : Elementwise {
  static constexpr int kSlots = 1;
  static SQ_FN constexpr bool is_signed(int) { return true; }

  struct Scalars {
    float gain1, gain2, shrink, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64) {
    const double beta1 = hyper[0], beta2 = hyper[1], decay = hyper[2];
    return {float(1 - beta1), float(1 - beta2), float(1 - lr * decay), float(-lr)};
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    F& m = state[0];
    const F blend = fma(grad - m, k.gain1, m);
    m = fma(grad - m, k.gain2, m);
    const F sign = blend > 0.0f ? splat(1.0f) : blend < 0.0f ? splat(-1.0f) : blend;
    return moved(weight, sign, k.step_size, k.shrink);
  }
};

}  // namespace sq
