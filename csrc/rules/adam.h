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
    float l2, shrink, gain1, beta2, gain2, unbias2, eps, step_size, usual_ratio;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double beta1 = hyper[0], beta2 = hyper[1], eps = hyper[2];
    const double l2 = hyper[3], decay = hyper[4];
    const double bias1 = 1 - ::pow(beta1, double(step)), bias2 = 1 - ::pow(beta2, double(step));
    const double usual = max(1.0, 4 * ::sqrt((1 - beta1) / (1 + beta1)));
    return {float(l2),    float(1 - lr * decay), float(1 - beta1),
            float(beta2), float(1 - beta2),      float(1 / ::sqrt(bias2)),
            float(eps),   float(-lr / bias1),    float(usual * bias1)};
  }

  static SQ_FN void update_moments(F grad, F* state, const Scalars& k) {
    F &m = state[0], &v = state[1], &divisor = state[kSlots - 1];
    m = fma(grad - m, k.gain1, m);
    v = fma(grad * k.gain2, grad, v * k.beta2);
    if constexpr (kAmsgrad) divisor = divisor > v ? divisor : v;  // a NaN in v wins
  }

  static SQ_FN F denominator(F s, const Scalars& k) { return fma(s, k.unbias2, k.eps); }

  // Updates the moments, and returns m over its denominator.
  static SQ_FN F ratio(F grad, F* state, const Scalars& k) {
    update_moments(grad, state, k);
    return divide(state[0], denominator(root(state[kSlots - 1]), k));
  }

  static SQ_FN F update(F weight, F grad, F* state, const Scalars& k) {
    return moved(weight, ratio(with_decay(grad, weight, k.l2), state, k), k.step_size, k.shrink);
  }

  // The update from moments that rounding may have made up to `slack` times too small.
  static SQ_FN F cautious_update(F weight, F grad, F* state, const Scalars& k, F slack) {
    F &m = state[0], &v = state[1];
    const F old_m = m, old_v = v;
    const F more_m = (slack - 1) * (1 - k.gain1), more_v = fma(slack, slack, -1.0f) * k.beta2;
    update_moments(with_decay(grad, weight, k.l2), state, k);
    const F divisor = denominator(root(v), k);
    if (__builtin_expect(any(abs(m) > divisor * k.usual_ratio), false)) {
      const F larger_m = fma(old_m, more_m, m), larger_v = fma(old_v, more_v, v);
      const F cautious = abs(divide(larger_m, denominator(root(larger_v), k)));
      const F limit = divisor * max(cautious, splat(k.usual_ratio));
      m = abs(m) > limit ? from_bits(bits(limit) | (bits(m) & kSignBit)) : m;
    }
    return moved(weight, divide(m, divisor), k.step_size, k.shrink);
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
