// The shared memory of multistage.cuh, in bytes. The host plans with this same header.
#pragma once

namespace shared_layout {

struct Multistage {
  // A quad of lanes takes four neighbouring runs of a column, of 16 bytes each.
  static constexpr int QUAD_BYTES = 64;
  static constexpr int PRODUCER_WARPS = 4;

  int bits, group_size, block_m;
  int tiles, warps_n, warps_k;  // A warp has `tiles` tiles of 16 columns.
  int runs;                     // For one lane, column and stage.
  int stages;

  int threads = 32 * (warps_n * warps_k + PRODUCER_WARPS);
  int block_n = 16 * tiles * warps_n;
  int column_bytes = warps_k * runs * QUAD_BYTES;
  int block_k = column_bytes * 8 / bits;
  // Scales are copied four at a time. Unless those line up with the K tiles, a tile's first four
  // start with some of the tile before.
  int four_groups = 4 * group_size;
  bool lines_up = block_k % four_groups == 0 || four_groups % block_k == 0;
  int scale_fours = bits == 16 ? 0 : (block_k + four_groups - 1) / four_groups + (lines_up ? 0 : 1);

  // Within a stage.
  int weights = 0;
  int scales = weights + block_n * column_bytes;
  int a = scales + block_n * scale_fours * 16;
  int stage_bytes = a + 2 * block_m * block_k;

  // The warps' partial sums take the place of the stages at the end.
  int sum_bytes = 4 * warps_k * block_m * block_n;
  int bytes = stages * stage_bytes > sum_bytes ? stages* stage_bytes : sum_bytes;
};

}  // namespace shared_layout
