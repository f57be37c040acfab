// The configuration of mma_gemm.cuh, and what follows from it. Its Config has:
//
//   Element, Result, N, K, A_IS_K_MAJOR, B_IS_K_MAJOR, HAS_BIAS, HAS_PROLOGUE, IS_ZERO_PADDED,
//   BLOCK_M, BLOCK_N, ITEMS, V, PARTS, RESIDUAL_SIZE        As in wgmma_traits.cuh.
//   IS_CONVOLUTION      For an implicit GEMM. See conv/gathered_windows.cuh, and what that lists.
//   WARPS_M, WARPS_N    The warps cut a CTA's tile into so many rows and columns of equal tiles.
//   K_TILE_BYTES        64 or 128.
//   STAGES              Of the pipeline of K tiles.
//   HAS_CP_ASYNC        Without it, a K tile passes through registers, and there are two stages.
#pragma once

#include <gemm/mma_gemm_layout.h>

#include <common/memory.cuh>

namespace mma_gemm {

template <class Config>
struct Traits : Config {
  using Element = typename Config::Element;
  using Result = typename Config::Result;
  using Layout = shared_layout::MmaGemm;
  static constexpr Layout LAYOUT = {Config::BLOCK_M, Config::BLOCK_N, Config::K_TILE_BYTES,
                                    Config::STAGES, sizeof(Result)};

  static constexpr int WARPS = Config::WARPS_M * Config::WARPS_N, THREADS = 32 * WARPS;
  static constexpr int WARP_M = Config::BLOCK_M / Config::WARPS_M;
  static constexpr int WARP_N = Config::BLOCK_N / Config::WARPS_N;
  static_assert(WARP_M % 16 == 0 && WARP_N % 16 == 0, "ldmatrix takes 16 rows or columns");
  static_assert(Config::BLOCK_N <= THREADS, "a thread loads the bias of one column");
  static_assert(Config::HAS_CP_ASYNC ? Config::STAGES >= 2 : Config::STAGES == 2);

  static constexpr int CHUNK = 16 / sizeof(Element);  // The elements that one copy moves.
  static constexpr int TAPS = Config::FILTER_D * Config::FILTER_H * Config::FILTER_W;
  static constexpr int WHOLE_K = TAPS * Config::K;
  static constexpr int BLOCK_K = Config::K_TILE_BYTES / sizeof(Element);
  static constexpr int K_TILES = (WHOLE_K + BLOCK_K - 1) / BLOCK_K;
  static constexpr int K_STEPS = Config::K_TILE_BYTES / 32;  // An instruction takes 32 bytes of K.
  DEVICE static bool is_within_k(u32 k) { return WHOLE_K % BLOCK_K == 0 || k < WHOLE_K; }

  // A quantised GEMM with a float result has a scale for each column, as well as a bias.
  static constexpr bool IS_SCALED = sizeof(Element) == 1 && !is_same<Result, i32>;
  using Bias = Either<IS_SCALED, float, Result>;
  using Accumulator = Either<is_byte<Element>, i32, float>;
  using Biased = Either<is_same<Result, i32>, i32, float>;

  // The tile scheduler and the epilogue are those of the wgmma GEMM, and wgmma_traits.cuh explains
  // the rest. Here there are no clusters, and all the warps run the epilogue.
  static constexpr int PART_N = Config::N / Config::PARTS;
  static constexpr int PART_BLOCK_N = Config::BLOCK_N / Config::PARTS;
  static constexpr int FILTERS_PER_GROUP = PART_N / Config::GROUPS;
  static constexpr bool HAS_RAGGED_GROUPS =
      Config::GROUPS > 1 && FILTERS_PER_GROUP % PART_BLOCK_N != 0;
  using Staged = Result;
  static constexpr int STAGING_PITCH = Config::BLOCK_N + Layout::STAGING_PADDING;
  static constexpr int EPILOGUE_M = Config::BLOCK_M, EPILOGUE_WARPS = WARPS;
  static constexpr int CLUSTER = 1, MULTICAST = 1, SPLIT_K = 1, HALO = 0;
  static constexpr int STAGING_STAGES = 0;  // There is no ring: a barrier precedes the epilogue.
  static constexpr bool B_IS_RESIDENT = false;
  static constexpr i64 LARGEST_B_IN_L2 = 1 << 20;  // Some of these cards have only 2 MB.
  DEVICE static int multicast_rank() { return 0; }
  DEVICE static int split_k_rank() { return 0; }
};

}  // namespace mma_gemm
