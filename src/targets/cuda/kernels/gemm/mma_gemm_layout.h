// The shared memory of mma_gemm.cuh, in bytes. The host plans with this same header.
#pragma once

namespace shared_layout {

struct MmaGemm {
  // Spare columns put neighbouring rows of the staged accumulators in different banks.
  static constexpr int STAGING_PADDING = 8;

  int block_m, block_n;
  int k_tile_bytes;  // A stage holds this much of K for each row of A and each column of B.
  int stages;
  int result_size;

  // Within a stage.
  int a = 0;
  int b = a + block_m * k_tile_bytes;
  int stage_bytes = b + block_n * k_tile_bytes;

  // After the main loop, these take the place of the stages. A scale or a bias has four bytes.
  int staging = 0;
  int scale_bias = staging + block_m * (block_n + STAGING_PADDING) * result_size;
  int epilogue_bytes = scale_bias + 2 * block_n * 4;

  int bytes = stages * stage_bytes > epilogue_bytes ? stages* stage_bytes : epilogue_bytes;
};

}  // namespace shared_layout
