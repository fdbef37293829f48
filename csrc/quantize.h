// Block-wise quantization with any code book. The specification is shardq8/kernels/quantizer.py.
//
// Include a device's vocabulary first.
#pragma once

namespace sq {

using Value = SQ_VALUE;

enum Pass : i64 { kFindScales, kEncode, kDecode };

// The arguments of a pass, each 64 bits wide.
struct Quantization {
  Pass pass;
  Value* values;
  u8* codes;
  u32* scales;         // the bits of floats, which order as their magnitudes do, with NaN on top
  const float* table;  // the code book to decode, and the 255 edges between its values to encode
  i64 count;
  i64 block_shift;

  SQ_FN u32& scale_of(i64 index) const { return scales[index >> block_shift]; }

  // A binary search without branches.
  SQ_FN I encode(F value, i64 index) const {
    const F normalised = value / max(from_bits(scale_of(index)), 0x1p-126f);
    I code = splat(0);
    SQ_UNROLL
    for (int stride = 128; stride; stride /= 2)
      code = normalised > gather(table, code + (stride - 1)) ? code + stride : code;
    return code;
  }

  SQ_FN F decode(I code, i64 index) const {
    return gather(table, code) * from_bits(scale_of(index));
  }
};

}  // namespace sq
