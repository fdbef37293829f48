// NAdam. The specification is shardq8/rules/nadam.py.
#pragma once

#include "rules/adam.h"

namespace sq {

struct Nadam : Adam<false> {
  struct Scalars {
    Adam::Scalars adam;
    float of_grad, of_average;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double beta1 = hyper[0], fade = ::pow(0.96, hyper[5]);
    double product = 1, faded = 1;
    for (i64 earlier = 1; earlier <= step && product >= 0x1p-40; ++earlier)
      product *= beta1 * (1 - 0.5 * (faded *= fade));
    faded = ::pow(fade, double(step));
    const double now = beta1 * (1 - 0.5 * faded), following = beta1 * (1 - 0.5 * faded * fade);
    Adam::Scalars adam = Adam::prepare(lr, hyper, step);
    adam.step_size = float(-lr);
    return {adam, float((1 - now) / (1 - product)), float(following / (1 - product * following))};
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    F &m = state[0], &v = state[1];
    grad = with_decay(grad, weight, k.adam.l2);
    m = fma(grad - m, k.adam.gain1, m);
    v = fma(grad * k.adam.gain2, grad, v * k.adam.beta2);
    const F blend = fma(grad, k.of_grad, m * k.of_average);
    const F ratio = divide(blend, fma(root(v), k.adam.unbias2, k.adam.eps));
    return moved(weight, ratio, k.adam.step_size, k.adam.shrink);
  }
};

}  // namespace sq
