// Adam and AdamW. The specification is shardq8/rules/adam.py.
#pragma once

namespace sq {

template <bool kAmsgrad>
struct Adam {
  static constexpr int kSlots = kAmsgrad ? 3 : 2;
  static constexpr int kWitness = 1;
  static SQ_FN constexpr bool is_signed(int slot) { return slot == 0; }
  static SQ_FN constexpr int relative_to(int slot) { return slot == 0 ? 1 : -1; }

  struct Scalars {
    float direction, l2, shrink, gain1, beta2, gain2, unbias2, eps, step_size;
  };

  static SQ_FN Scalars prepare(double lr, const double* hyper, i64 step) {
    const double beta1 = hyper[0], beta2 = hyper[1], eps = hyper[2];
    const double l2 = hyper[3], decay = hyper[4], direction = hyper[5];
    return {float(direction),
            float(l2),
            float(1 - lr * decay),
            float(1 - beta1),
            float(beta2),
            float(1 - beta2),
            float(1 / ::sqrt(1 - ::pow(beta2, double(step)))),
            float(eps),
            float(-lr / (1 - ::pow(beta1, double(step))))};
  }

  static SQ_FN F update(F weight, F grad, F (&state)[kSlots], const Scalars& k) {
    F &m = state[0], &v = state[1], &divisor = state[kSlots - 1];
    grad = fma(weight, k.l2, grad * k.direction);
    m = fma(grad - m, k.gain1, m);
    v = fma(grad * k.gain2, grad, v * k.beta2);
    if constexpr (kAmsgrad) divisor = divisor > v ? divisor : v;  // a NaN in v wins
    return fma(divide(m, fma(root(divisor), k.unbias2, k.eps)), k.step_size, weight * k.shrink);
  }
};

}  // namespace sq
