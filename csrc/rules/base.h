// What rules have in common. The specification is shardq8/rules/base.py.
//
// A rule declares its slots, turns hyperparameters into Scalars once per tensor in `prepare`, and
// has an `update` that returns the new weight and changes the state in place. It reads the weight
// only through `with_decay` and `moved`, which keep infinite and denormal weights as torch does.
#pragma once

namespace sq {

// A decay of 0 adds nothing, even to an infinite weight's gradient. Testing it as an integer leaves
// a CPU's vector units free.
SQ_FN F with_decay(F grad, F weight, float decay) {
  return bits(decay) << 1 ? fma(weight, decay, grad) : grad;
}

struct Elementwise {
  static constexpr bool kLayerwise = false;
  static SQ_FN constexpr int relative_to(int) { return -1; }
  static SQ_FN constexpr bool is_bounded(int) { return false; }
};

// Scales the learning rate of a rule that has a `direction`. Its own hyperparameters come first.
template <class Inner>
struct Layerwise : Inner {
  static constexpr bool kLayerwise = true;

  static SQ_FN double trust_ratio(const double* hyper, double weight_norm, double direction_norm) {
    const double coefficient = hyper[0], ceiling = hyper[1];
    if (weight_norm == 0 || direction_norm == 0) return 1;
    return min(coefficient * weight_norm / direction_norm, ceiling);
  }

  static SQ_FN typename Inner::Scalars prepare(double lr, const double* hyper, i64 step) {
    return Inner::prepare(lr, hyper + 2, step);
  }
};

// False where a weight's state has overflowed. A relative slot never does so before its base.
template <class Rule>
SQ_FN auto is_sound(const F* state) {
  auto sound = splat(0.0f) == 0.0f;
  SQ_UNROLL
  for (int slot = 0; slot < Rule::kSlots; ++slot)
    if (Rule::relative_to(slot) < 0)
      sound &= (Rule::is_signed(slot) ? abs(state[slot]) : state[slot]) <= kLargestState;
  return sound;
}

}  // namespace sq
