// Lets clang-tidy read the kernels' headers, by declaring what NVRTC has built in.

#ifdef __CUDA__
#include <__clang_cuda_builtin_vars.h>

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __noinline__ inline
#define memcpy __builtin_memcpy

struct uint4 {
  unsigned x, y, z, w;
};
struct float2 {
  float x, y;
};

// clang-format off
template <class T> __device__ T __shfl_sync(unsigned, T, int);
template <class T> __device__ T __shfl_xor_sync(unsigned, T, int);
__device__ bool __any_sync(unsigned, bool), __all_sync(unsigned, bool);
__device__ void __syncwarp();
__device__ int __syncthreads_or(int), atomicAdd(int*, int);
__device__ unsigned __ballot_sync(unsigned, bool);
__device__ int __ffs(unsigned), __popc(unsigned);
__device__ unsigned __byte_perm(unsigned, unsigned, unsigned), __vmaxu2(unsigned, unsigned);
__device__ unsigned long __cvta_generic_to_shared(const void*);
__device__ int min(int, int), max(int, int);
__device__ float fabs(float), sqrt(float), rsqrt(float), exp(float), log(float), sin(float),
    cos(float), tanh(float), erf(float), floor(float), ceil(float), rint(float), fmod(float, float),
    expm1(float), log1p(float), tan(float), asin(float), acos(float), atan(float), sinh(float),
    cosh(float), asinh(float), acosh(float), atanh(float), pow(float, float), fmaxf(float, float), fmaf(float, float, float), fabsf(float);
__device__ double ceil(double);
// clang-format on
#endif

#include <attention/block_mask.cuh>
#include <attention/flash_decoding.cuh>
#include <attention/flash_mma.cuh>
#include <attention/flash_wgmma.cuh>
#include <attention/paged_flash.cuh>
#include <attention/score_bounds.cuh>
#include <common/prelude.cuh>
#include <conv/back_to_back.cuh>
#include <conv/depthwise_pointwise.cuh>
#include <conv/large_depthwise.cuh>
#include <gemm/fp32_gemm.cuh>
#include <gemm/gemv.cuh>
#include <gemm/grouped_gemm.cuh>
#include <gemm/grouped_gemv.cuh>
#include <gemm/grouped_wgmma.cuh>
#include <gemm/mma_gemm.cuh>
#include <gemm/multistage.cuh>
#include <gemm/simt_gemm.cuh>
#include <ops/concat.cuh>
#include <ops/delta_rule_scan.cuh>
#include <ops/group_norm.cuh>
#include <ops/linear_attention.cuh>
#include <ops/nms.cuh>
#include <ops/recurrent_mma.cuh>
#include <ops/recurrent_simt.cuh>
#include <ops/roi_align.cuh>
#include <ops/sample.cuh>
#include <ops/scan.cuh>
#include <ops/scatter.cuh>
#include <ops/segments.cuh>
#include <ops/sort.cuh>

// Each kernel is instantiated with a Config that reaches as much of its code as one can.

struct Nothing {
  template <class... Arguments>
  DEVICE void operator()(const Arguments&... /*arguments*/) const {}
};

struct AttentionConfig {
  using Element = half;
  struct ScoreMod {
    static constexpr int TERMS = 1;
    static constexpr bool VARIES_BY_QUERY = false;
    struct TileLoads {};
    struct BlockLoads {};
    DEVICE ScoreTerms<TERMS> terms(i64, i64, i64, i64) const { return {}; }
    DEVICE static float apply(float score, const ScoreTerms<TERMS>& terms) {
      return score + terms.at[0];
    }
  };
  static constexpr int KEY_SIZE = 64, VALUE_SIZE = 64, BLOCK_N = 64, THREADS = 512, V = 8;
  static constexpr float SCALE = 0.125F, SOFTCAP = 0, GAIN = 1, MASKED = -1024;
  static constexpr float SMALL_PRODUCT = 16000, SMALLEST_HIDING_GAP = 8192;
  static constexpr bool IS_3XTF32 = false, IS_ADDITIVE = true, CLAMPS = false, ROUNDS_MASKS = true;
  static constexpr bool ZERO_HIDDEN_ROWS = true, ZERO_NAN_ROWS = true, HAS_HUGE_SCORES = true;
  static constexpr bool HAS_TERMS = true, HAS_BLOCK_MASK = true, HAS_BOUNDS = true;
  static constexpr int CONSUMERS = 2, SHARED_BYTES = 227 << 10;
  static constexpr int WARPS = 4, STRIPS = 2, VALUE_SLICE = 64, HEADS = 4, SPLITS = 8;
  static constexpr bool IS_ALIGNED = true, SPLITS_KV = false, HEADS_FIRST = false;
  static constexpr bool IS_RELATIVE = true, IS_SHORT = false;
  static constexpr bool HAS_UNCLASSIFIED_TERMS = true, HAS_HUGE_MASKS = true;
  static constexpr bool IS_PACKED = true, BATCH_INVARIANT = false;
  static constexpr int ALL_HEADS = 32, GROUP = 4, TILES = 1;
  static constexpr bool SKIPS_FIRST_KEYS = true, TABLES_ARE_INPUTS = true;
};

struct PagedConfig : AttentionConfig {
  static constexpr int STRIPS = 1;
  static constexpr bool IS_PACKED = false;
};

template struct flash_mma::Kernel<AttentionConfig>;
template struct flash_decoding::Kernel<AttentionConfig>;
template struct paged_flash::Kernel<PagedConfig>;
template struct score_bounds::Kernel<AttentionConfig>;
template struct block_mask::Kernel<AttentionConfig>;
auto* const flash_wgmma_kernel = &flash_wgmma::Kernel<AttentionConfig>::run<TensorMap>;

struct WindowConfig {
  using Element = half;
  using Result = half;
  static constexpr int AXES = 3, FILTER_D = 3, STRIDE_D = 1, DILATION_D = 1;
  static constexpr int FILTER_H = 3, STRIDE_H = 2, DILATION_H = 1;
  static constexpr int FILTER_W = 3, STRIDE_W = 2, DILATION_W = 1;
  static constexpr int ITEMS = 4, V = 8;
  static constexpr bool HAS_BIAS = true;
};

struct GemmConfig : WindowConfig {
  static constexpr int N = 768, K = 768, GROUPS = 1, MIDDLE = 128, PARTS = 1, RESIDUAL_SIZE = 2;
  static constexpr int BLOCK_M = 128, BLOCK_N = 128, A_BOX = 128, B_BOX = 128, STAGES = 3;
  static constexpr int MULTICAST = 1, SPLIT_K = 1, EPILOGUE_WARPS = 3, STAGING_STAGES = 1;
  static constexpr int SHARED_TAPS = 1, HALO = 0, SHARED_BYTES = 227 << 10;
  static constexpr bool A_IS_K_MAJOR = true, B_IS_K_MAJOR = true, B_IS_RESIDENT = false;
  static constexpr bool A_IS_BATCHED = false, B_IS_BATCHED = false;
  static constexpr bool B_IS_WEIGHT = true, BIAS_IS_WEIGHT = true, HAS_FIRST_BIAS = true;
  static constexpr bool IS_CONVOLUTION = true, IS_ZERO_PADDED = false, HAS_PROLOGUE = false;

  template <class D>
  DEVICE static void wgmma(D& /*d*/, u64 /*a*/, u64 /*b*/, int /*accumulates*/) {}
};

struct SplitKConfig : GemmConfig {
  static constexpr int SPLIT_K = 2;
  static constexpr bool IS_ZERO_PADDED = true, HAS_PROLOGUE = true;
};

template struct fp32_gemm::Kernel<GemmConfig>;
auto* const wgmma_gemm_kernel = &wgmma_gemm::Kernel<SplitKConfig>::run<Nothing, Nothing>;
auto* const back_to_back_kernel = &back_to_back::Kernel<GemmConfig>::run<Nothing, Nothing>;

template <bool CONVOLVES>
struct MmaConfig : GemmConfig {
  static constexpr int WARPS_M = 2, WARPS_N = 2, K_TILE_BYTES = 64, STAGES = 2, BLOCK = 64;
  static constexpr bool IS_CONVOLUTION = CONVOLVES, IS_ZERO_PADDED = CONVOLVES;
  static constexpr bool HAS_CP_ASYNC = CONVOLVES, HAS_PROLOGUE = !CONVOLVES;
};

auto* const mma_gemm_kernel = &mma_gemm::Kernel<MmaConfig<false>>::run<Nothing, Nothing>;
auto* const mma_conv_kernel = &mma_gemm::Kernel<MmaConfig<true>>::run<Nothing, Nothing>;
template struct simt_gemm::Kernel<MmaConfig<false>>;

struct GemvConfig {
  using Element = half;
  using Result = half;
  static constexpr int N = 768, K = 768, BITS = 4, GROUP_SIZE = 32, PAIR_DISTANCE = 8;
  static constexpr int BLOCK_M = 4, WARPS = 8, STAGES = 4, SCALE_WORDS = 68;
  static constexpr i64 PITCH = 512, SCALES_AT = 384;
  static constexpr bool A_IS_IN_SHARED = true, HAS_BIAS = true, B_IS_WEIGHT = true, HAS_TMA = true;
};

auto* const gemv_kernel = &gemv::Kernel<GemvConfig>::run<Nothing, Nothing>;

struct MultistageConfig : GemvConfig {
  static constexpr int BLOCK_M = 32, TILES = 1, WARPS_N = 4, WARPS_K = 2, RUNS = 1;
  static constexpr bool USES_WGMMA = true;
};

template struct multistage::Consumer<multistage::Traits<MultistageConfig>>;
auto* const multistage_kernel = &multistage::Kernel<MultistageConfig>::run<Nothing>;

template <int FIELD_BITS>
struct GroupedConfig {
  using Element = half;
  using Number = float;
  static constexpr int THREADS = 256, GROUPS = 8, N = 768, K = 768, STAGES = 3, V = 4;
  static constexpr int BITS = FIELD_BITS, HEAD = 1, ZERO_POINT = 8, WORDS = 4, RUN = 4;
  static constexpr int BLOCK_M = 128, BLOCK_N = 32, CHOICES = 2, CHOICES_PITCH = 8;
  static constexpr bool PREFETCHES = true, HAS_PROLOGUE = false;
};

auto* const grouped_tiles_kernel = &grouped_tiles::Kernel<GroupedConfig<0>>::run;
auto* const grouped_gemm_kernel = &grouped_gemm::Kernel<GroupedConfig<0>>::run;
auto* const grouped_wgmma_kernel = &grouped_wgmma::Kernel<GroupedConfig<0>>::run;
auto* const grouped_gemv_kernel = &grouped_gemv::Kernel<GroupedConfig<0>>::run<Nothing>;
auto* const quantised_grouped_gemm_kernel = &grouped_gemm::Kernel<GroupedConfig<4>>::run;
auto* const quantised_grouped_gemv_kernel = &grouped_gemv::Kernel<GroupedConfig<4>>::run<Nothing>;

struct LinearAttentionConfig {
  using Number = float;
  static constexpr int THREADS = 128, LANES = 8, DEPTH = 128, WIDTH = 128, DECAYS = 1;
  static constexpr int QUERY_HEADS = 16, KEY_HEADS = 16, HEADS = 32, OUTPUT_HEADS = 32;
  static constexpr int SHARED_BYTES = 90624, MATRICES_BYTES = 10496;
  static constexpr bool CORRECTS = true, IS_PACKED = true, IS_3XTF32 = true;
};

template struct linear_attention::Kernel<LinearAttentionConfig>;
template struct delta_rule_chunks::Kernel<LinearAttentionConfig>;
template struct delta_rule_scan::Kernel<LinearAttentionConfig>;

struct DepthwiseConfig : WindowConfig {
  static constexpr int THREADS = 128, CHANNELS = 24, PITCH = 128, N = 24, LANES = 3;
  static constexpr bool HAS_WEIGHTS = true, IS_MAXIMUM = false, HAS_SECOND_BIAS = true;
};

auto* const depthwise_kernel = &depthwise::Kernel<DepthwiseConfig>::run<Nothing>;
struct LargeDepthwiseConfig : DepthwiseConfig {
  static constexpr int WINDOWS = 8, SPACING = 1, STEP = 2, TAPS = 2;
};

auto* const large_depthwise_kernel = &large_depthwise::Kernel<LargeDepthwiseConfig>::run<Nothing>;
auto* const pair_kernel = &depthwise_pointwise::Kernel<DepthwiseConfig>::run<Nothing, Nothing>;

struct OperatorConfig {
  using Element = half;
  using Number = float;
  static constexpr int THREADS = 512, PART = 2048, IDENTITY = 0, RUN = 2048, SHARE = 128,
                       PARTS = 32, RATIO = 0, LENGTH = 60, LANES = 4;
  static constexpr int CHANNELS = 320, GROUPS = 32, V = 8, ITEMS = 8, ACROSS = 14;
  static constexpr int GATES = 4, DIRECTIONS = 2, WIDTH = 650, BLOCK_M = 8, VOCABULARY = 32000;
  static constexpr float FULL_WEIGHT = 0x1p40F, VANISHING_GAP = 28;
  static constexpr bool DESCENDING = true, IS_WIDE = true, REPLACES = false;
  static constexpr bool IS_CENTRED = true, AVERAGES = true;
  static constexpr bool REVERSES = true, IS_VARIANT = false, QUANTISES_STATE = false;
  static constexpr float CLIP = 0, EPSILON = 1e-5F;

  DEVICE static Number combine(Number a, Number b) { return a + b; }
  DEVICE static Number activate(int /*number*/, Number x) { return x; }
};

struct SegmentsConfig {
  using Element = int;
  static constexpr int THREADS = 32, TILE_ROWS = 128;
};

template struct concat::Kernel<OperatorConfig>;
template struct group_norm::Kernel<OperatorConfig>;
template struct nms::Kernel<OperatorConfig>;
template struct recurrent_mma::Kernel<OperatorConfig>;
template struct recurrent_simt::Kernel<OperatorConfig>;
template struct roi_align::Kernel<OperatorConfig>;
template struct sample::Kernel<OperatorConfig>;
template struct scan::Kernel<OperatorConfig>;
template struct scatter::Kernel<OperatorConfig>;
template struct segments::Kernel<SegmentsConfig>;
template struct sort::Kernel<OperatorConfig>;
