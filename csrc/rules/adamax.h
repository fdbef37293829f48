// Adamax. The specification is shardq8/rules/adamax.py.
#pragma once

#include "rules/adam.h"

namespace sq {

struct Adamax : Adam<false> {
  struct Scalars {
    float l2, gain1, beta2, eps, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double beta1 = hyper[0], beta2 = hyper[1], eps = hyper[2], l2 = hyper[3];
    return {float(l2), float(1 - beta1), float(beta2), float(eps),
            float(-lr / (1 - ::pow(beta1, double(step))))};
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    F& m = state[0];
    grad = with_decay(grad, weight, k.l2);
    m = fma(grad - m, k.gain1, m);
    const F faded = root(state[1]) * k.beta2, fresh = abs(grad) + k.eps;
    const F u = faded > fresh ? faded : fresh;  // a NaN in the gradient wins
    const F kept = grad != 0.0f ? u : faded;
    state[1] = kept * kept;
    return moved(weight, divide(m, u), k.step_size);
  }
};

}  // namespace sq
