// The shared memory of wgmma_gemm.cuh, in bytes. The host plans with this same header.
#pragma once

namespace shared_layout {

struct WgmmaGemm {
  // A pipeline stage holds this much of K for each row of A and each column of B.
  static constexpr int K_TILE_BYTES = 128;
  // Spare columns put neighbouring rows of the staged accumulators in different banks.
  static constexpr int STAGING_PADDING = 8;
  static constexpr int BARRIER_BYTES = 256;

  int block_m, block_n;
  int halo;                 // The further rows of an A tile.
  int stages, items_per_a;  // Of the operands' ring, and those of its items that read one A tile.
  int b_stages;
  int staging_stages, staged_size;  // The size is that of one accumulator.
  int term_bytes;                   // Of a warpgroup's scales and biases.

  int a_rows = (block_m + halo + 7) / 8 * 8;
  // An A tile is loaded again only when the ring has released all the items that read it.
  int a_stages = (stages + items_per_a - 2) / items_per_a + 1;

  int a = 0;
  int b = a + a_stages * a_rows * K_TILE_BYTES;
  int staging = b + b_stages * block_n * K_TILE_BYTES;
  int scale_bias = staging + staging_stages * block_m * (block_n + STAGING_PADDING) * staged_size;
  int barriers = (scale_bias + block_m / 64 * term_bytes + 7) / 8 * 8;
  int bytes = barriers + BARRIER_BYTES;
};

}  // namespace shared_layout
