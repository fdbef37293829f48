// AdEMAMix. The specification is shardq8/rules/ademamix.py.
#pragma once

#include "rules/adam.h"

namespace sq {

struct Ademamix : Elementwise {
  static constexpr int kSlots = 3;
  static SQ_FN constexpr bool is_signed(int slot) { return slot != 1; }
  static SQ_FN constexpr int relative_to(int slot) { return slot != 1 ? 1 : -1; }
  static SQ_FN constexpr bool is_bounded(int slot) { return slot == 0; }

  struct Scalars {
    Adam<false>::Scalars adam;
    float gain3, of_slow;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double beta1 = hyper[0], t_alpha = hyper[7], t_beta3 = hyper[8], t = double(step);
    double beta3 = hyper[5], alpha = hyper[6];
    if (t < t_alpha) alpha *= t / t_alpha;
    if (t < t_beta3)
      beta3 =
          min(::exp(1 / ((1 - t / t_beta3) / ::log(beta1) + t / t_beta3 / ::log(beta3))), beta3);
    return {Adam<false>::prepare(lr, hyper, step), float(1 - beta3),
            float(alpha * (1 - ::pow(beta1, t)))};
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    F &m = state[0], &v = state[1], &slow = state[2];
    m = fma(grad - m, k.adam.gain1, m);
    v = fma(grad * k.adam.gain2, grad, v * k.adam.beta2);
    slow = fma(grad - slow, k.gain3, slow);
    const F ratio = divide(fma(slow, k.of_slow, m), fma(root(v), k.adam.unbias2, k.adam.eps));
    return moved(weight, ratio, k.adam.step_size, k.adam.shrink);
  }
};

}  // namespace sq
