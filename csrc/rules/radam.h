// RAdam. The specification is shardq8/rules/radam.py.
#pragma once

#include "rules/adam.h"

namespace sq {

struct Radam : Adam<false> {
  struct Scalars {
    Adam::Scalars adam;
    float rectifier;  // 0 while the step is plain momentum
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double beta2 = hyper[1], t = double(step), faded = ::pow(beta2, t);
    const double n = 2 / (1 - beta2) - 1, rho = n - 2 * t * faded / (1 - faded);
    const double square = (rho - 4) * (rho - 2) * n / ((n - 4) * (n - 2) * rho) * (1 - faded);
    return {Adam::prepare(lr, hyper, step), rho > 5 ? float(::sqrt(square)) : 0.0f};
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    F &m = state[0], &v = state[1];
    grad = with_decay(grad, weight, k.adam.l2);
    m = fma(grad - m, k.adam.gain1, m);
    v = fma(grad * k.adam.gain2, grad, v * k.adam.beta2);
    const F rectified = divide(m, root(v) + k.adam.eps) * k.rectifier;
    const F direction = splat(k.rectifier) > 0.0f ? rectified : m;
    return moved(weight, direction, k.adam.step_size, k.adam.shrink);
  }
};

}  // namespace sq
