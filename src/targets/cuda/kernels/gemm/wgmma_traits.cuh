// The configuration of wgmma_gemm.cuh, and what follows from it. Its Config has:
//
//   Element, Result              The types of A and B, and of the result. With a u8 A, B is i8.
//   N, K                         M is known only at run time. A convolution's K is that of one tap.
//   A_IS_K_MAJOR, B_IS_K_MAJOR   Whether K is the operand's contiguous axis.
//   A_IS_BATCHED, B_IS_BATCHED
//   B_IS_WEIGHT, BIAS_IS_WEIGHT  Whether no kernel writes it, so that it can be loaded early.
//   HAS_BIAS, HAS_PROLOGUE
//   IS_CONVOLUTION               For an implicit GEMM. See conv/im2col.cuh, and what that lists.
//   IS_ZERO_PADDED               See conv/zero_padding.cuh.
//
//   BLOCK_M, BLOCK_N             The tile of the result that a CTA computes.
//   A_BOX, B_BOX                 The rows of A, and the columns of B, that one TMA load moves.
//   STAGES                       Of the pipeline of K tiles.
//   MULTICAST                    The CTAs of a cluster, one above the other, that share B's loads.
//   SPLIT_K                      The CTAs of a cluster that share one tile, each with a part of K.
//   B_IS_RESIDENT                Whether a CTA keeps to its columns, and so loads B only once.
//   SHARED_TAPS, HALO            So many neighbouring taps of a line read one A tile, which has so
//                                many more rows. See conv/im2col.cuh. Otherwise 1 and 0.
//   wgmma(d, a, b, accumulates)  The instruction for BLOCK_N, on two descriptors.
//
//   EPILOGUE_WARPS
//   STAGING_STAGES               How many tiles' accumulators can wait for those warps.
//   ITEMS, V                     Of a Fragment; see common/epilogue.cuh.
//   PARTS                        2 if the epilogue pairs each column with that N / 2 further on, as
//                                SwiGLU does. A tile then has columns from both halves.
//                                Otherwise 1.
//   RESIDUAL_SIZE                The bytes of an element of the residual, or 0 if there is none.
#pragma once

#include <gemm/wgmma_gemm_layout.h>

#include <common/memory.cuh>

namespace wgmma_gemm {

template <class Config>
struct Traits : Config {
  using Element = typename Config::Element;
  using Result = typename Config::Result;
  using Layout = shared_layout::WgmmaGemm;

  static_assert(Config::BLOCK_M % 64 == 0, "a warpgroup takes 64 rows");
  static_assert(Config::BLOCK_N % 16 == 0, "accumulators are staged 16 columns at a time");
  static_assert(Config::MULTICAST == 1 || Config::SPLIT_K == 1, "a cluster serves one purpose");
  static constexpr int CLUSTER = Config::MULTICAST * Config::SPLIT_K;
  static constexpr int CONSUMER_WARPS = Config::BLOCK_M / 16;
  static constexpr int THREADS = 32 * (CONSUMER_WARPS + 1 + Config::EPILOGUE_WARPS);

  static constexpr int BLOCK_K = Layout::K_TILE_BYTES / sizeof(Element);
  static constexpr int TAPS = Config::FILTER_D * Config::FILTER_H * Config::FILTER_W;
  // For one CTA, and so for one part of a split K.
  static constexpr int K_TILES =
      ((Config::K + BLOCK_K - 1) / BLOCK_K * TAPS + Config::SPLIT_K - 1) / Config::SPLIT_K;

  // An item of the operands' ring is one K tile. Where B is resident it brings only A, and so is
  // all the K tiles that share that.
  static constexpr int K_TILES_PER_ITEM = Config::B_IS_RESIDENT ? Config::SHARED_TAPS : 1;
  static constexpr int ITEMS_PER_A = Config::SHARED_TAPS / K_TILES_PER_ITEM;
  static_assert(Config::FILTER_W % Config::SHARED_TAPS == 0);
  static_assert(Config::HALO == 0 || (Config::SPLIT_K == 1 && Config::STRIDE_W == 1));

  static constexpr i64 LARGEST_B_IN_L2 = 10 << 20;  // See gemm/tile_scheduler.cuh.

  // The columns of one part, in all and in a tile.
  static constexpr int PART_N = Config::N / Config::PARTS;
  static constexpr int PART_BLOCK_N = Config::BLOCK_N / Config::PARTS;
  // A tile keeps to one group of a convolution, so the last tile of each may have spare columns.
  static constexpr int FILTERS_PER_GROUP = PART_N / Config::GROUPS;
  static constexpr bool HAS_RAGGED_GROUPS =
      Config::GROUPS > 1 && FILTERS_PER_GROUP % PART_BLOCK_N != 0;
  // Under split-K, each CTA runs the epilogue on this many of the tile's rows.
  static constexpr int EPILOGUE_M = Config::BLOCK_M / Config::SPLIT_K;
  static_assert(EPILOGUE_M % 16 == 0, "a warp sends all its 16 rows to one CTA");

  // A quantised GEMM with a float result has a scale for each column, as well as a bias.
  static constexpr bool IS_SCALED = sizeof(Element) == 1 && !is_same<Result, i32>;
  using Bias = Either<IS_SCALED, float, Result>;
  // The scales, if any, and then the biases of two neighbouring columns.
  using ScaleBias = Vector<Bias, IS_SCALED ? 4 : 2>;
  static constexpr int COLUMN_PAIRS = Config::HAS_BIAS ? Config::BLOCK_N / 2 : 1;

  // Partial sums are not rounded before they are added.
  using Staged = Either<Config::SPLIT_K == 1, Result, float>;
  static constexpr int STAGING_PITCH = Config::BLOCK_N + Layout::STAGING_PADDING;

  static constexpr Layout LAYOUT = {
      Config::BLOCK_M,        Config::BLOCK_N, Config::HALO,
      Config::STAGES,         ITEMS_PER_A,     Config::B_IS_RESIDENT ? K_TILES : Config::STAGES,
      Config::STAGING_STAGES, sizeof(Staged),  sizeof(ScaleBias) * COLUMN_PAIRS};

  DEVICE static int multicast_rank() { return block_index() % Config::MULTICAST; }
  DEVICE static int split_k_rank() { return block_index() % Config::SPLIT_K; }
};

// The operands that have one value for each column. Either may be null.
template <class C>
struct ColumnOperands {
  const typename C::Bias *scale, *bias;
};

}  // namespace wgmma_gemm
