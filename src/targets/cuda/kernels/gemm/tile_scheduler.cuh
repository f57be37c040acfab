// The persistent tile scheduler of wgmma_gemm.cuh: which tiles of the result each cluster computes.
#pragma once

#include <gemm/wgmma_traits.cuh>

namespace wgmma_gemm {

// Where a tile starts.
template <class C>
struct Tile {
  int batch, row, column;

  // The GEMM's column for one of the tile's. A tile has its parts side by side.
  DEVICE int column_of(int own) const {
    return column + own % C::PART_BLOCK_N + own / C::PART_BLOCK_N * C::PART_N;
  }
};

// Cluster c takes the tiles c, c + clusters, and so on. They are numbered row by row, unless B is
// too large for L2. Then the rasterisation is grouped: GROUP_M rows of tiles are walked column by
// column, so that the tiles in flight share their operands.
template <class C>
struct TileScheduler {
  static constexpr i64 LARGEST_B_IN_L2 = 10 << 20;
  static constexpr bool B_FITS_L2 =
      i64(C::N) * C::K * C::TAPS * sizeof(typename C::Element) <= LARGEST_B_IN_L2;
  static constexpr u32 GROUP_M = C::B_IS_RESIDENT || B_FITS_L2 ? 1 : 8;
  // Here a group is one of a convolution's. Any other GEMM has just one.
  static constexpr u32 TILES_PER_GROUP =
      (C::FILTERS_PER_GROUP + C::PART_BLOCK_N - 1) / C::PART_BLOCK_N;
  static constexpr u32 TILES_N = C::GROUPS * TILES_PER_GROUP;
  static constexpr u32 CLUSTER_M = C::BLOCK_M * C::MULTICAST;

  int batch, rows;
  int backwards;  // For the serpentine order; see serpentine_block_index().

  DEVICE u32 tiles_m() const { return (rows + CLUSTER_M - 1) / CLUSTER_M; }
  DEVICE u32 count() const { return batch * tiles_m() * TILES_N; }
  DEVICE u32 first() const { return block_index() / C::CLUSTER; }
  DEVICE u32 after(u32 t) const { return t + block_count() / C::CLUSTER; }

  DEVICE static int first_column(u32 tile_n) {
    if (!C::HAS_RAGGED_GROUPS) return tile_n * C::PART_BLOCK_N;
    return tile_n / TILES_PER_GROUP * C::FILTERS_PER_GROUP +
           tile_n % TILES_PER_GROUP * C::PART_BLOCK_N;
  }

  // Under multicast, a CTA's tile may lie wholly below the last row.
  DEVICE Tile<C> operator[](u32 t) const {
    if (backwards) t = count() - 1 - t;
    const u32 matrix = batch == 1 ? 0 : t / (tiles_m() * TILES_N);
    const u32 in_matrix = t - matrix * tiles_m() * TILES_N;
    const u32 top = in_matrix / (GROUP_M * TILES_N) * GROUP_M;
    const u32 height = op::min(tiles_m() - top, GROUP_M);
    const u32 in_group = in_matrix - top * TILES_N;
    return {int(matrix),
            int((top + in_group % height) * CLUSTER_M + C::multicast_rank() * C::BLOCK_M),
            first_column(in_group / height)};
  }

  // For a CTA that takes whole rows of tiles instead. `visit` gets the first row of each.
  template <class Visit>
  DEVICE void for_each_row(const Visit& visit) const {
    NO_UNROLL for (u32 t = first(); t < tiles_m(); t = after(t)) {
      visit(int((backwards ? tiles_m() - 1 - t : t) * CLUSTER_M));
    }
  }
};

}  // namespace wgmma_gemm
