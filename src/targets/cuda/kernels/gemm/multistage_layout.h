// The shared memory of multistage.cuh, in bytes. The host plans with this same header.
#pragma once

namespace shared_layout {

struct Multistage {
  // Four lanes take 16 bytes each of one column or row. A plane has those for all the columns or
  // rows.
  static constexpr int QUAD_BYTES = 64;

  int bits, block_m;
  int tiles, warps_n, warps_k;  // A warp has `tiles` tiles of 16 columns.
  int runs;                     // Of 16 bytes of weights, for one lane, column and stage.
  int stages;

  int block_n = 16 * tiles * warps_n;
  int planes = warps_k * runs;  // Of the weights. The activations have 16 / bits for each.
  int block_k = planes * QUAD_BYTES * 8 / bits;

  // Within a stage.
  int weights = 0;
  int scales = weights + planes * block_n * QUAD_BYTES;
  int a = scales + (bits < 16 ? planes * block_n * QUAD_BYTES / 4 : 0);
  int stage_bytes = a + 2 * block_m * block_k;

  // The warps' partial sums take the place of the stages at the end.
  int sum_bytes = 4 * warps_k * block_m * block_n;
  int bytes = stages * stage_bytes > sum_bytes ? stages* stage_bytes : sum_bytes;
};

}  // namespace shared_layout
