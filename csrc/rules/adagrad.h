// Adagrad. The specification is shardq8/rules/adagrad.py.
#pragma once

#include "rules/base.h"

namespace sq {

struct Adagrad : Elementwise {
  static constexpr int kSlots = 1;
  static SQ_FN constexpr bool is_signed(int) { return false; }

  struct Scalars {
    float l2, initial, eps, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double lr_decay = hyper[0], initial = hyper[1], eps = hyper[2], l2 = hyper[3];
    return {float(l2), float(step == 1 ? initial : 0), float(eps),
            float(-lr / (1 + double(step - 1) * lr_decay))};
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    grad = with_decay(grad, weight, k.l2);
    state[0] = fma(grad, grad, state[0] + k.initial);
    return moved(weight, divide(grad, root(state[0]) + k.eps), k.step_size);
  }
};

}  // namespace sq
