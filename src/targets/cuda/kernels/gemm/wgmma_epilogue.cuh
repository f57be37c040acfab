// The epilogue's side of wgmma_gemm.cuh: it takes a tile's accumulators from shared memory, adds up
// the partial sums of a split K, and hands the result to generated code in Fragments.
// mma_gemm.cuh ends in the same way.
#pragma once

#include <gemm/tile_scheduler.cuh>

namespace wgmma_gemm {

// What the epilogue reads beside each accumulator. Its own loads are too few to hide the latency of
// DRAM, so the consumer warps prefetch a tile's part into L2 as they start on that tile.
template <class C>
struct Residual {
  const char* start;

  // Two threads share a row, and take its cache lines in turn.
  DEVICE void prefetch(const TileScheduler<C>& tiles, Tile<C> tile, u32 first_row = 0) const {
    constexpr u32 LINE = 128;
    const u32 row = tiles.results_before(tile.row) + first_row + thread_index() / 2;
    const i64 first = (i64(tile.batch) * tiles.results + row) * C::N + tile.column;
    const u32 width = op::min(C::N - tile.column, C::BLOCK_N);
    EACH(i, (C::BLOCK_N * C::RESIDUAL_SIZE + 2 * LINE - 1) / (2 * LINE)) {
      const u32 at = (2 * i + thread_index() % 2) * LINE;
      if (row < tiles.results && at < width * C::RESIDUAL_SIZE)
        prefetch_l2(start + first * C::RESIDUAL_SIZE + at);
    }
  }
};

// Accumulators on their way to the epilogue. Under split-K, it has only this CTA's rows, and a copy
// of them from each CTA of the cluster.
template <class C>
struct alignas(16) Staging {
  typename C::Staged sums[C::SPLIT_K][C::EPILOGUE_M][C::STAGING_PITCH];
};

// Waits until the accumulators of this CTA's tile number m are staged.
template <class C>
DEVICE void wait_for_staging(u32 m);

// See common/epilogue.cuh. A warp takes a chunk of 32 * ITEMS vectors, row by row, and neighbouring
// lanes hold neighbouring vectors.
template <class C>
struct Fragment {
  static constexpr int ITEMS = C::ITEMS, V = C::V;
  static constexpr u32 PER_ROW = C::PART_BLOCK_N / V, CHUNK = 32 * ITEMS;
  static_assert(C::PART_BLOCK_N % V == 0);

  const Staging<C>& staging;
  i64 first_row;
  u32 m, rows;
  u32 first_vector;  // Of the tile, in a row of the result.
  u32 first;         // Of this thread, in the tile.

  DEVICE void wait() const {
    if constexpr (C::STAGING_STAGES > 0) wait_for_staging<C>(m);
  }
  // Spelled so that the compiler sees that a thread's addresses differ by constants.
  DEVICE u32 rows_on(int k) const {
    return 32 % PER_ROW == 0 ? 32 / PER_ROW * k : (first % PER_ROW + 32 * k) / PER_ROW;
  }
  DEVICE u32 tile_row(int k) const { return first / PER_ROW + rows_on(k); }
  DEVICE u32 tile_vector(int k) const { return (first + 32 * k % PER_ROW) % PER_ROW; }
  DEVICE i64 row(int k) const { return first_row + first / PER_ROW + rows_on(k); }

  // Gives zeros for a column that the tile lacks.
  template <class T>
  DEVICE void read(T (&to)[V], int k, int distance) const {
    const int column =
        tile_vector(k) * V + (C::PARTS == 2 && distance == C::PART_N ? C::PART_BLOCK_N : distance);
    const bool is_staged = (C::EPILOGUE_M * PER_ROW % CHUNK == 0 || tile_row(k) < C::EPILOGUE_M) &&
                           u32(column) < C::BLOCK_N;
    const int offset = tile_row(k) * C::STAGING_PITCH + column;
    load(to, staging.sums[0][0], offset, is_staged);
    if constexpr (C::SPLIT_K > 1) {
      // The split-K reduction. Its order is fixed, so every run gives the same bits.
      EACH(s, C::SPLIT_K - 1) {
        float partial[V];
        load(partial, staging.sums[s + 1][0], offset, is_staged);
        EACH(e, V) to[e] += partial[e];
      }
      EACH(e, V) to[e] = op::cast<typename C::Result>(to[e]);
    }
  }

  // A tile's spare columns hold the next group's filters times this group's channels.
  DEVICE bool is_in_group(int k) const {
    if constexpr (C::HAS_RAGGED_GROUPS) {
      static_assert(C::FILTERS_PER_GROUP % V == 0);
      constexpr u32 PER_GROUP = C::FILTERS_PER_GROUP / V;
      return first_vector % PER_GROUP + tile_vector(k) < PER_GROUP;
    } else {
      return true;
    }
  }

  template <u32 FIRST, u32 COUNT>
  DEVICE bool overlaps() const {
    return COUNT == C::PART_N ||
           (first_vector + PER_ROW > FIRST / V && first_vector < (FIRST + COUNT) / V);
  }
  template <u32 FIRST>
  DEVICE i64 position(int k) const {
    return first_vector + tile_vector(k) - FIRST / V;
  }
  template <u32 FIRST, u32 COUNT>
  DEVICE bool exists(int k) const {
    constexpr bool HAS_WHOLE_TILES =
        !C::HAS_RAGGED_GROUPS && FIRST % C::PART_BLOCK_N == 0 && COUNT % C::PART_BLOCK_N == 0;
    return tile_row(k) < rows && is_in_group(k) &&
           (HAS_WHOLE_TILES || position<FIRST>(k) < COUNT / V);
  }
};

// The 16 bytes that start `skip` bytes into `low`, and go on in `high`. Registers cannot be
// indexed, so this shifts in steps of 8 bytes, 4 bytes, and the rest.
DEVICE Words<u32, 4> funnel_shift(const Words<u32, 4>& low, const Words<u32, 4>& high, u32 skip) {
  u32 w[8];
  EACH(i, 4) {
    w[i] = low.elements[i];
    w[4 + i] = high.elements[i];
  }
  EACH(i, 6) w[i] = skip & 8 ? w[i + 2] : w[i];
  EACH(i, 5) w[i] = skip & 4 ? w[i + 1] : w[i];
  Words<u32, 4> result;
  EACH(i, 4) result.elements[i] = u32((u64(w[i + 1]) << 32 | w[i]) >> skip % 4 * 8);
  return result;
}

// A plain store of rows that do not start at multiples of 16 bytes, as a vocabulary's often do not.
// Each row's vectors are moved along to where memory is aligned, so the last one wraps around to
// the tile's first columns. The stores are evict-first: rows so long would push A and B out of L2.
template <class T, class C>
DEVICE void store_unaligned_rows(T* to, const Fragment<C>& fragment) {
  constexpr int V = C::V;
  static_assert(C::SPLIT_K == 1 && V * sizeof(T) == 16);
  const u32 left = fragment.first_vector * V;
  const u32 width = op::min<u32>(C::N - left, C::BLOCK_N);
  fragment.wait();
  EACH(k, C::ITEMS) {
    if (fragment.tile_row(k) >= fragment.rows) break;
    const i64 start = fragment.row(k) * C::N + left;
    const u32 skew = u32(-start) % V;
    const u32 own = fragment.tile_vector(k);
    const u32 first = own * V + skew;
    const auto* row =
        reinterpret_cast<const Words<u32, 4>*>(fragment.staging.sums[0][fragment.tile_row(k)]);
    const auto words =
        funnel_shift(row[own], row[(own + 1) % Fragment<C>::PER_ROW], skew * sizeof(T));
    if (first + V <= width) {
      store_streaming(to + start + first, words.elements);
      continue;
    }
    const auto vector = bit_cast<Vector<T, V>>(words);
    EACH(e, V) {
      const u32 column = (first + e) % C::BLOCK_N;
      if (column < width) to[start + column] = vector.elements[e];
    }
  }
}

// Runs the epilogue on this CTA's rows of its tile number m, as warp `rank` of `warps`.
template <class C, class Epilogue>
DEVICE void run_epilogue(const Staging<C>& staging, const TileScheduler<C>& tiles, Tile<C> tile,
                         u32 m, u32 rank, u32 warps, const Epilogue& epilogue) {
  constexpr u32 PER_ROW = Fragment<C>::PER_ROW, CHUNK = Fragment<C>::CHUNK;
  constexpr u32 CHUNKS = (C::EPILOGUE_M * PER_ROW + CHUNK - 1) / CHUNK;
  constexpr int WARPS = C::EPILOGUE_WARPS;
  const int start = tile.row + C::split_k_rank() * C::EPILOGUE_M;
  const int top = tiles.results_before(start);
  const int in_tile = tiles.results_before(start + C::EPILOGUE_M) - top;
  const u32 rows = op::max(op::min(tiles.results - top, in_tile), 0);
  // Where the chunks do not go round evenly, the warps take turns to have one more.
  if (warps == WARPS) rank = (rank + m % WARPS * (CHUNKS % WARPS)) % WARPS;
  NO_UNROLL for (u32 i = rank; i * CHUNK < rows * PER_ROW; i += warps) {
    epilogue(Fragment<C>{staging, i64(tile.batch) * tiles.results + top, m, rows,
                         u32(tile.column) / C::V, i * CHUNK + thread_index() % 32});
  }
}

}  // namespace wgmma_gemm
