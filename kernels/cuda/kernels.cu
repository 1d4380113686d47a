// Every kernel, as one module. `scripts/build-ptx` compiles this to `kernels.ptx`.
//
// Each kernel takes one struct, which `src/gpu/cuda/abi.rs` mirrors field for field.
#include "attend_each.cuh"
#include "attend_many.cuh"
#include "delta_scan.cuh"
#include "dense_few.cuh"
#include "dense_many.cuh"
#include "embed.cuh"
#include "gemm.cuh"
#include "pass.cuh"
#include "probe.cuh"
#include "sample.cuh"

// `abi.rs` asserts the same sizes.
static_assert(sizeof(Divisor) == 8);
static_assert(sizeof(Input) == 40);
static_assert(sizeof(Output) == 24);
static_assert(sizeof(Ternary) == 64);
static_assert(sizeof(Rounded) == 32);
static_assert(sizeof(Gemv) == 192);
static_assert(sizeof(Round) == 80);
static_assert(sizeof(Expand) == 88);
static_assert(sizeof(Gemm) == 160);
static_assert(sizeof(Parts) == 48);
static_assert(sizeof(RoundGroups) == 128);
static_assert(sizeof(Dense) == 32);
static_assert(sizeof(Stage) == 48);
static_assert(sizeof(DenseProduct) == 80);
static_assert(sizeof(DenseFew) == 104);
static_assert(sizeof(DenseSmall) == 96);
static_assert(sizeof(Embed<Dense>) == 64);
static_assert(sizeof(Embed<Ternary>) == 96);
static_assert(sizeof(Sample) == 40);
static_assert(sizeof(Likeliest) == 24);
static_assert(sizeof(Query) == 64);
static_assert(sizeof(Attention) == 104);
static_assert(sizeof(Cache) == 56);
static_assert(sizeof(AttendOne) == 3736);
static_assert(sizeof(AttendMany) == 1136);
static_assert(sizeof(AttentionChunk) == 64);
static_assert(sizeof(AttendEach) == 3816);
static_assert(sizeof(Mixture) == 88);
static_assert(sizeof(Transform) == 72);
static_assert(sizeof(Gating) == 32);
static_assert(sizeof(DeltaSequence) == 16);
static_assert(sizeof(DeltaNet) == 1112);
static_assert(sizeof(DeltaLayer) == 88);
static_assert(sizeof(DeltaChunk) == 24);
static_assert(sizeof(DeltaPrompt) == 488);
static_assert(sizeof(MailboxOffsets) == 16);
static_assert(sizeof(Step) == 40);
static_assert(sizeof(Pass) == 40 + PASS_STEP_BYTES);
static_assert(sizeof(Probe) == 16);
static_assert(sizeof(SpanResult) == 32);
static_assert(sizeof(AttentionScratch) <= ATTENTION_SCRATCH_BYTES);
static_assert(sizeof(DeltaFactors) == 544);
static_assert(sizeof(DeltaScratch) == 4752);
static_assert(sizeof(DeferredUpdates) == 3200);
static_assert(COUNTER_COPIES * sizeof(Counter) == 2048);
