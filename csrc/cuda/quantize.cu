// The CUDA kernel for `quantize` and `dequantize`: one thread per element.
#include "cuda/scalar.cuh"

// After the vocabulary that it is written in.
#include "quantize.h"

namespace sq {

extern "C" __global__ void shardq8_quantize(Quantization task) {
  const i64 index = i64(blockIdx.x) * SQ_THREADS + threadIdx.x;
  const bool inside = index < task.count;
  if (task.pass == kFindScales) {
    // A warp lies within one block.
    U largest = inside ? bits(widen(task.values[index])) & ~kSignBit : 0;
    SQ_UNROLL
    for (int gap = 16; gap; gap /= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, gap));
    // Looking first spares most atomics where a whole tensor shares one scale.
    if (inside && threadIdx.x % 32 == 0 && largest > task.scale_of(index))
      atomicMax(&task.scale_of(index), largest);
  } else if (inside && task.pass == kEncode) {
    narrow(task.codes[index], task.encode(widen(task.values[index]), index));
  } else if (inside) {
    narrow(task.values[index], task.decode(widen(task.codes[index]), index));
  }
}

}  // namespace sq
