// Every kernel, as one module. `scripts/build-ptx` compiles this to `kernels.ptx`.
//
// Each kernel takes one struct, which `src/cuda/abi.rs` mirrors field for field.
#include "attend_many.cuh"
#include "attend_one.cuh"
#include "dense.cuh"
#include "experts.cuh"
#include "gemm.cuh"
#include "gemv.cuh"
#include "probe.cuh"
#include "tokens.cuh"
