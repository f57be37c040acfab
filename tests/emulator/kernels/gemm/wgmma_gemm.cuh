// The host's stand-in for the main loop of gemm/wgmma_gemm.cuh. The tensor maps, the tile
// scheduler, the prologue and the epilogue are the real ones.
#pragma once

#include <conv/read_window.cuh>
#include <conv/zero_padding.cuh>
#include <gemm/next_weights.cuh>
#include <gemm/wgmma_epilogue.cuh>

namespace wgmma_gemm {

template <class C>
void wait_for_staging(u32 /*m*/) {}

// One vector of A.
template <class C>
struct OperandFragment {
  static constexpr int ITEMS = 1, V = 8;
  float* values;
  i64 vector;

  void wait() const {}
  void prefetch(const void* /*of_columns*/) const {}
  i64 at(int /*k*/) const { return vector; }
  bool has(int /*k*/) const { return true; }
  void read(float (&to)[V], int /*k*/, int /*distance*/) const {
    EACH(e, V) to[e] = values[e];
  }
  void write(const float (&x)[V], int /*k*/) const {
    EACH(e, V) values[e] = op::cast<typename C::Element>(x[e]);
  }
};

template <class C>
void read_column(Factors<C>& to, const TensorMap& b, int batch, int column) {
  using Weight = Either<is_same<typename C::Element, u8>, i8, typename C::Element>;
  EACH(i, GEMM_K<C>) {
    to[i] = element_in<Weight, C::B_IS_K_MAJOR>(b, C::B_IS_BATCHED ? batch : i / C::K, column,
                                                i % C::K);
  }
}

template <class Config>
struct Kernel {
  using C = Traits<Config>;
  using Fragment = wgmma_gemm::Fragment<C>;
  using OperandFragment = wgmma_gemm::OperandFragment<C>;
  static constexpr int THREADS = C::THREADS;

  template <class Prologue>
  static void read_row(Factors<C>& to, const TensorMap& a, int batch, int row,
                       const Prologue& prologue) {
    EACH(k, C::K) {
      to[k] = element_in<typename C::Element, C::A_IS_K_MAJOR>(a, C::A_IS_BATCHED * batch, row, k);
    }
    if constexpr (C::HAS_PROLOGUE) {
      for (int k = 0; k < C::K; k += 8) prologue(OperandFragment{to + k, k / 8});
    }
  }

  static double finish_sum(double sum, ColumnOperands<C> columns, const Im2col<C>& im2col, int row,
                           int column) {
    if (C::IS_ZERO_PADDED && !__builtin_isfinite(sum)) {
      sum = 0;
      EACH(s, C::SPLIT_K) sum += double(sum_without_padding(im2col, row, column, s));
    }
    if (C::IS_SCALED) sum *= double(columns.scale[column]);
    return C::HAS_BIAS ? sum + double(columns.bias[column]) : sum;
  }

  template <class Prologue>
  static void stage(Staging<C>& staging, const TensorMap& a, const TensorMap& b,
                    ColumnOperands<C> columns, const TileScheduler<C>& tiles,
                    const Im2col<C>& im2col, Tile<C> tile, const Prologue& prologue) {
    using Exact = Either<is_same<typename C::Result, i32>, i64, float>;
    static Factors<C> left, right[C::BLOCK_N];
    EACH(j, C::BLOCK_N) {
      if (tile.column_of(j) < C::N) read_column<C>(right[j], b, tile.batch, tile.column_of(j));
    }
    EACH(i, C::EPILOGUE_M) {
      const int row = tile.row + C::split_k_rank() * C::EPILOGUE_M + i;
      if (row >= tiles.rows()) break;
      if constexpr (C::IS_CONVOLUTION) {
        read_window<C>(left, a, im2col.window_of(tile.row, tile.column), row - tile.row);
      } else {
        read_row(left, a, tile.batch, row, prologue);
      }
      EACH(j, C::BLOCK_N) {
        const int column = tile.column_of(j);
        if (column >= C::N) continue;
        const double sum =
            finish_sum(sum_of_products(left, right[j], GEMM_K<C>), columns, im2col, row, column);
        EACH(s, C::SPLIT_K) {
          staging.sums[s][tiles.staged_row(tile, i)][j] =
              op::cast<typename C::Staged>(Exact(sum / C::SPLIT_K));
        }
      }
    }
  }

  template <class Prologue, class Epilogue>
  static void run(const TensorMap& a, const TensorMap& b, ColumnOperands<C> columns,
                  const TileScheduler<C>& tiles, const Im2col<C>& im2col,
                  const Residual<C>& residual, const NextWeights& next_weights,
                  const Prologue& prologue, const Epilogue& epilogue) {
    static Staging<C> staging;
    if (block_count() % C::CLUSTER != 0 || tiles.first() >= tiles.count()) __builtin_trap();
    if (C::SPLIT_K > 1 && tiles.after(0) < tiles.count()) __builtin_trap();
    if (thread_index() == 0) next_weights.prefetch_in_bulk();
    await_previous_kernel();
    for (u32 t = tiles.first(); t < tiles.count(); t = tiles.after(t)) {
      if (C::B_IS_RESIDENT && tiles[t].column != tiles[tiles.first()].column) __builtin_trap();
      if (thread_index() < 32 * C::CONSUMER_WARPS) residual.prefetch(tiles, tiles[t]);
      if (thread_index() == 0) stage(staging, a, b, columns, tiles, im2col, tiles[t], prologue);
      block_barrier();
      run_epilogue(staging, tiles, tiles[t], 0, thread_index() / 32, THREADS / 32, epilogue);
      block_barrier();
    }
  }
};

}  // namespace wgmma_gemm
