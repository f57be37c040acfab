// The persistent tile scheduler of wgmma_gemm.cuh: which tiles of the result each cluster computes.
// In mma_gemm.cuh, each CTA takes one of those tiles.
#pragma once

#include <gemm/wgmma_traits.cuh>

namespace wgmma_gemm {

// Where a tile starts.
template <class C>
struct Tile {
  int batch, row, column;
  bool shares_b = true;  // With the other CTAs of a multicast cluster.

  // The GEMM's column for one of the tile's. A tile has its parts side by side.
  DEVICE int column_of(int own) const {
    return column + own % C::PART_BLOCK_N + own / C::PART_BLOCK_N * C::PART_N;
  }
};

// Cluster c takes the tiles c, c + clusters, and so on. They are numbered row by row, unless B is
// too large for L2. Then the rasterisation is grouped: GROUP_M rows of tiles are walked column by
// column, so that the tiles in flight share their operands.
//
// The tiles of a multicast cluster lie one above the other. If that leaves a row of tiles over, it
// comes last, and there they lie side by side.
template <class C>
struct TileScheduler {
  static constexpr bool B_FITS_L2 =
      i64(C::N) * C::K * C::TAPS * sizeof(typename C::Element) <= C::LARGEST_B_IN_L2;
  static constexpr u32 GROUP_M = C::B_IS_RESIDENT || B_FITS_L2 ? 1 : 8;
  // Here a group is one of a convolution's. Any other GEMM has just one.
  static constexpr u32 TILES_PER_GROUP =
      (C::FILTERS_PER_GROUP + C::PART_BLOCK_N - 1) / C::PART_BLOCK_N;
  static constexpr u32 TILES_N = C::GROUPS * TILES_PER_GROUP;
  static_assert(C::MULTICAST <= 2);

  int batch, results;  // The latter are the rows of one matrix of the result.
  int backwards;       // For the serpentine order; see serpentine_block_index().
  int width = 1;       // Of the result's lines, which matters only with a halo.

  // Those of A, which are more where it has a halo.
  DEVICE int rows() const { return results + u32(results) / width * C::HALO; }
  // How many of A's rows before this one give a result.
  DEVICE int results_before(int row) const {
    if (C::HALO == 0) return row;
    const u32 line = u32(row) / (width + C::HALO);
    return line * width + op::min<u32>(row - line * (width + C::HALO), width);
  }
  // Where a row of a tile is staged. Those that give a result come first, without gaps.
  DEVICE int staged_row(Tile<C> tile, int own) const {
    if (C::HALO == 0) return own;
    const int earlier = results_before(tile.row + own) - results_before(tile.row);
    const bool is_result = u32(tile.row + own) % (width + C::HALO) < width;
    return is_result ? earlier : C::BLOCK_M - 1 - (own - earlier);
  }

  DEVICE u32 tiles_m() const { return u32(rows() + C::BLOCK_M - 1) / C::BLOCK_M; }
  DEVICE u32 clusters_m() const { return tiles_m() / C::MULTICAST; }
  DEVICE u32 per_matrix() const { return (tiles_m() * TILES_N + C::MULTICAST - 1) / C::MULTICAST; }
  DEVICE u32 count() const { return batch * per_matrix(); }
  DEVICE u32 first() const { return block_index() / C::CLUSTER; }
  DEVICE u32 after(u32 t) const { return t + block_count() / C::CLUSTER; }

  DEVICE static int first_column(u32 tile_n) {
    if (!C::HAS_RAGGED_GROUPS) return tile_n * C::PART_BLOCK_N;
    return tile_n / TILES_PER_GROUP * C::FILTERS_PER_GROUP +
           tile_n % TILES_PER_GROUP * C::PART_BLOCK_N;
  }

  // Under multicast, the very last tile may lie wholly below the last row.
  DEVICE Tile<C> operator[](u32 t) const {
    if (backwards) t = count() - 1 - t;
    const u32 matrix = batch == 1 ? 0 : t / per_matrix();
    const u32 in_matrix = t - matrix * per_matrix();
    if (C::MULTICAST > 1 && in_matrix >= clusters_m() * TILES_N) {
      const u32 number = in_matrix * C::MULTICAST + C::multicast_rank();
      return {int(matrix), int(number / TILES_N * C::BLOCK_M), first_column(number % TILES_N),
              false};
    }
    const u32 top = in_matrix / (GROUP_M * TILES_N) * GROUP_M;
    const u32 height = op::min(clusters_m() - top, GROUP_M);
    const u32 in_group = in_matrix - top * TILES_N;
    const u32 tile_m = (top + in_group % height) * C::MULTICAST + C::multicast_rank();
    return {int(matrix), int(tile_m * C::BLOCK_M), first_column(in_group / height)};
  }

  // For a CTA that takes whole rows of tiles instead. `visit` gets the first row of each.
  template <class Visit>
  DEVICE void for_each_row(const Visit& visit) const {
    NO_UNROLL for (u32 t = first(); t < tiles_m(); t = after(t)) {
      visit(int((backwards ? tiles_m() - 1 - t : t) * C::BLOCK_M));
    }
  }
};

}  // namespace wgmma_gemm
