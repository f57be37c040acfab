// The tiles of 16 columns into which the kernels for few rows cut a result. A tile is eight columns
// and the eight that lie PAIR further on, so that an epilogue such as SwiGLU or rotary finds both
// columns of a pair in it.
#pragma once

#include <common/scalar.cuh>

// One lane's column, with the part of a Fragment that is about columns. See common/epilogue.cuh.
template <int N, int PAIR>
struct PairedColumn {
  static_assert(PAIR % 8 == 0);
  static constexpr u32 TILES = (N + 2 * PAIR - 1) / (2 * PAIR) * (PAIR / 8);

  u32 tile, own;
  float biases[2] = {};  // Of its column, and of the other one of its pair.

  // The GEMM's column for one of a tile's sixteen.
  DEVICE static u32 column_of(u32 tile, u32 own) {
    return tile / (PAIR / 8) * 2 * PAIR + tile % (PAIR / 8) * 8 + own % 8 + own / 8 * PAIR;
  }

  template <class Result>
  DEVICE void load_biases(const Result* bias) {
    EACH(i, 2) {
      const u32 column = column_of(tile, own ^ 8 * i);
      biases[i] = load(bias, column, column < N);
    }
  }

  template <u32 FIRST, u32 COUNT>
  DEVICE bool overlaps() const {
    return column_of(tile, 15) + 1 > FIRST && column_of(tile, 0) < FIRST + COUNT;
  }
  template <u32 FIRST>
  DEVICE i64 position(int /*k*/) const {
    return column_of(tile, own) - FIRST;
  }
};
