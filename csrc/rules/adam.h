// Adam, AdamW and LAMB. The specification is shardq8/rules/adam.py.
#pragma once

#include "rules/base.h"

namespace sq {

template <bool kAmsgrad>
struct Adam : Elementwise {
  static constexpr int kSlots = kAmsgrad ? 3 : 2;
  static SQ_FN constexpr bool is_signed(int slot) { return slot == 0; }
  static SQ_FN constexpr int relative_to(int slot) { return slot == 0 ? 1 : -1; }
  static SQ_FN constexpr bool is_bounded(int slot) { return slot == 0; }

  struct Scalars {
    float l2, shrink, gain1, beta2, gain2, unbias2, eps, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double beta1 = hyper[0], beta2 = hyper[1], eps = hyper[2];
    const double l2 = hyper[3], decay = hyper[4];
    return {float(l2),        float(1 - lr * decay),
            float(1 - beta1), float(beta2),
            float(1 - beta2), float(1 / ::sqrt(1 - ::pow(beta2, double(step)))),
            float(eps),       float(-lr / (1 - ::pow(beta1, double(step))))};
  }

  // Updates the moments, and returns m over its denominator.
  static SQ_FN F ratio(F grad, F* state, const Scalars& k) {
    F &m = state[0], &v = state[1], &divisor = state[kSlots - 1];
    m = fma(grad - m, k.gain1, m);
    v = fma(grad * k.gain2, grad, v * k.beta2);
    if constexpr (kAmsgrad) divisor = divisor > v ? divisor : v;  // a NaN in v wins
    return divide(m, fma(root(divisor), k.unbias2, k.eps));
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    return moved(weight, ratio(with_decay(grad, weight, k.l2), state, k), k.step_size, k.shrink);
  }
};

struct LambDirection : Adam<false> {
  struct Scalars {
    Adam::Scalars adam;
    float decay, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    // At a learning rate of -1, Adam's step size only undoes the bias of m.
    return {Adam::prepare(-1, hyper, step), float(hyper[4]), float(-lr)};
  }

  static SQ_FN F direction(F weight, F grad, F* state, const Scalars& k) {
    const F decay = with_decay(splat(0.0f), weight, k.decay);
    return fma(ratio(grad, state, k.adam), k.adam.step_size, decay);
  }
  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    return moved(weight, direction(weight, grad, state, k), k.step_size);
  }
};
using Lamb = Layerwise<LambDirection>;

}  // namespace sq
