// Unquantized state. The specification is shardq8/codecs/fp32.py.
#pragma once

namespace sq {

struct Fp32 {
  static constexpr int kBlock = 256;  // only a unit of work: elements share nothing
  using Value = float;
  using Scale = float;
  static constexpr bool kScaled = false;
  static constexpr bool kPacked = false;
  static SQ_FN constexpr Value zero(bool) { return 0; }

  template <class Rule, class Block>
  class State {
   public:
    SQ_FN explicit State(const Block& block) {
      SQ_UNROLL
      for (int slot = 0; slot < Rule::kSlots; ++slot) block.open(slot, values_[slot]);
    }

    SQ_FN void decode(int j, F* state) const {
      SQ_UNROLL
      for (int slot = 0; slot < Rule::kSlots; ++slot) state[slot] = values_[slot].get(j);
    }

    SQ_FN void keep(int j, const F* state) {
      SQ_UNROLL
      for (int slot = 0; slot < Rule::kSlots; ++slot) values_[slot].set(j, state[slot]);
    }

    SQ_FN void choose_scale(const Block&, int, u32) {}
    SQ_FN void encode(const Block&, int, int, u32) {}
    SQ_FN void flush(int slot) { values_[slot].flush(); }

   private:
    typename Block::template Column<float> values_[kMaxSlots];
  };
};

}  // namespace sq
