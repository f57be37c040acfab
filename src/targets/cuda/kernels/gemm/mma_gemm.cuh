// A GEMM on mma.sync, for the cards that have no wgmma: D = epilogue(prologue(A) B * scale + bias),
// in int8, FP8, 16 bits or TF32. It is also an implicit GEMM convolution. The scheme is that of
// CUTLASS 2's multistage kernels.
//
// A CTA takes one tile of the result. All its warps copy operands, multiply and run the epilogue,
// so it is another CTA on the SM that keeps the tensor cores busy during an epilogue.
//
//   for each K tile, and each step of 32 bytes in it:
//     ldmatrix the next step's fragments, into the other of two sets of registers
//     cp.async a share of a later K tile, into the stage that was read last
//     mma.sync on this step's fragments
//     before the tile's last step: wait for the next K tile, run the prologue on it, barrier
//   scale, bias, and write the accumulators over the stages; barrier; generated epilogue
//
// gemm/mma_traits.cuh lists what the Config must have.
#pragma once

#include <arch/tf32.cuh>
#include <conv/gathered_windows.cuh>
#include <gemm/wgmma_epilogue.cuh>

namespace mma_gemm {

using wgmma_gemm::ColumnOperands, wgmma_gemm::Staging, wgmma_gemm::Tile, wgmma_gemm::TileScheduler;

// See common/epilogue.cuh. A thread rewrites the chunks of A that it has copied itself, so it needs
// no barrier first. What lies beyond K stays zero.
template <class C>
struct OperandFragment {
  using ATile = OperandTile<C, true>;
  static constexpr int ITEMS = ATile::ITEMS, V = C::CHUNK;

  u32 k_tile, stage;

  DEVICE void wait() const {}
  DEVICE u32 vector() const { return k_tile * ATile::CHUNKS + ATile::own_chunk(); }
  DEVICE i64 at(int /*k*/) const { return op::min<u32>(vector(), C::K / V - 1); }
  DEVICE bool has(int /*k*/) const { return true; }
  DEVICE void prefetch(const void* /*of_columns*/) const {}
  DEVICE auto* chunk(int k) const {
    return reinterpret_cast<typename C::Element*>(ATile::own_item(stage, k));
  }
  DEVICE void read(float (&to)[V], int k, int /*distance*/) const { load(to, chunk(k), 0, true); }
  DEVICE void write(const float (&x)[V], int k) const {
    store(chunk(k), 0, x, C::is_within_k(vector() * V));
  }
};

// The ring of K tiles in shared memory.
template <class C, class AReader, class Prologue>
struct Pipeline {
  // A K tile's copies are spread over the steps, unless it is needed right after them.
  static constexpr int SHARES = C::STAGES > 2 ? C::K_STEPS : 1;
  static constexpr u32 STAGE_BYTES = C::LAYOUT.stage_bytes;

  Copier<OperandTile<C, true>, AReader, C::HAS_CP_ASYNC> a;
  Copier<OperandTile<C, false>, MatrixReader<C, false>, C::HAS_CP_ASYNC> b;
  const Prologue& prologue;
  // Where the stage starts that is being read, and the one before it, which is being filled.
  u32 reading = (C::STAGES - 1) * STAGE_BYTES, filling = 0;

  // Each K tile is one group of copies, even past the end.
  DEVICE void copy(u32 k_tile, int share) {
    if (share >= SHARES) return;
    if (k_tile < C::K_TILES) {
      a.template start<SHARES>(k_tile, filling, share);
      b.template start<SHARES>(k_tile, filling, share);
    }
    if (share < SHARES - 1) return;
    cp_async_commit();
    a.reader.advance();
    b.reader.advance();
  }

  DEVICE void fill() {
    EACH(k_tile, C::STAGES - 1) {
      filling = k_tile * STAGE_BYTES;
      EACH(share, SHARES) copy(k_tile, share);
    }
  }

  // Every warp must have all that it needs of the K tile before this one in its registers.
  DEVICE void turn_to(u32 k_tile) {
    filling = reading;
    reading = reading == (C::STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
    if constexpr (C::HAS_CP_ASYNC) {
      cp_async_wait<C::STAGES - 2>();
    } else {
      a.land(reading);
      b.land(reading);
    }
    if constexpr (C::HAS_PROLOGUE) {
      if (k_tile < C::K_TILES) prologue(OperandFragment<C>{k_tile, reading});
    }
    block_barrier();
  }
};

// One warp's part of the tile.
template <class C>
struct Warp {
  using Element = typename C::Element;
  using Biased = typename C::Biased;
  using ATile = OperandTile<C, true>;
  using BTile = OperandTile<C, false>;
  static constexpr int M = C::WARP_M / 16, N = C::WARP_N / 8;  // In instructions.

  struct Fragments {
    u32 a[M][4], b[N / 2][4];
  };

  const u32 top = thread_index() / 32 / C::WARPS_N * C::WARP_M;
  const u32 left = thread_index() / 32 % C::WARPS_N * C::WARP_N;
  typename C::Accumulator sums[M][N][4] = {};

  DEVICE void read(Fragments& to, u32 stage, int step) const {
    EACH(m, M) ATile::read(to.a[m], stage, ATile::lane_offset(top), m, step);
    EACH(n, N / 2) BTile::read(to.b[n], stage, BTile::lane_offset(left), n, step);
  }

  DEVICE static u32 rounded(u32 word) {
    return is_same<Element, float> ? round_to_tf32(word) : word;
  }

  // The order is serpentine, so that each instruction shares an operand with the one before it.
  DEVICE void multiply(const Fragments& x) {
    EACH(n, N) {
      const u32* b = x.b[n / 2] + n % 2 * 2;
      EACH(i, M) {
        const int m = n % 2 ? M - 1 - i : i;
        const u32* a = x.a[m];
        mma_sync<Element>(sums[m][n], {rounded(a[0]), rounded(a[1]), rounded(a[2]), rounded(a[3])},
                          rounded(b[0]), rounded(b[1]));
      }
    }
  }

  template <class Operands>
  DEVICE void main_loop(Operands& pipeline) {
    constexpr int AHEAD = C::STAGES - 1;
    Fragments fragments[2];
    const auto prepare = [&](u32 k_tile, int step) {
      if (step == 0) pipeline.turn_to(k_tile);
      read(fragments[step % 2], pipeline.reading, step);
      pipeline.copy(k_tile + AHEAD, step);
    };
    prepare(0, 0);
    NO_UNROLL for (u32 k_tile = 0; k_tile < C::K_TILES; ++k_tile) {
      EACH(step, C::K_STEPS) {
        prepare(k_tile + (step + 1) / C::K_STEPS, (step + 1) % C::K_STEPS);
        multiply(fragments[step % 2]);
      }
    }
  }

  // A pixel that is not finite leaves no finite sum in its row, so one column tells for the tile.
  DEVICE bool has_met_non_finite() const {
    float total = 0;
    EACH(m, M) total += float(sums[m][0][0]) + float(sums[m][0][2]);
    return !(op::abs(total) < infinity());
  }

  // A thread holds two neighbouring columns of each instruction's result, in two rows.
  DEVICE void stage(Staging<C>& to, const Biased* scales, const Biased* biases) const {
    const u32 lane = thread_index() % 32;
    EACH(n, N) {
      const u32 column = left + 8 * n + lane % 4 * 2;
      Biased scale[2], bias[2];
      load(scale, scales, column, C::IS_SCALED);
      load(bias, biases, column, C::HAS_BIAS);
      EACH(i, 2 * M) {
        Biased pair[2];
        EACH(e, 2) {
          pair[e] = Biased(sums[i / 2][n][i % 2 * 2 + e]);
          if constexpr (C::IS_SCALED) pair[e] *= scale[e];
          if constexpr (C::HAS_BIAS) pair[e] += bias[e];
        }
        store(to.sums[0][top + 8 * i + lane / 4], column, pair, true);
      }
    }
  }
};

template <class Config>
struct Kernel {
  using C = Traits<Config>;
  using Fragment = wgmma_gemm::Fragment<C>;
  using OperandFragment = mma_gemm::OperandFragment<C>;
  using Biased = typename C::Biased;
  using A = Either<C::IS_CONVOLUTION, Image<C>, Matrices<C>>;
  using AReader = Either<C::IS_CONVOLUTION, WindowReader<C>, MatrixReader<C, true>>;
  static constexpr int THREADS = C::THREADS;
  static_assert(sizeof(Staging<C>) == C::LAYOUT.scale_bias - C::LAYOUT.staging);

  DEVICE static Staging<C>& staging() { return *dynamic_shared<Staging<C>>(C::LAYOUT.staging); }
  DEVICE static Biased* scales() { return dynamic_shared<Biased>(C::LAYOUT.scale_bias); }
  DEVICE static Biased* biases() { return scales() + C::BLOCK_N; }

  // This is rare, and needs no speed.
  DEVICE static void stage_without_padding(const A& image, const Matrices<C>& weights, Tile<C> tile,
                                           int rows) {
    if constexpr (C::IS_ZERO_PADDED) {
      NO_UNROLL for (u32 i = thread_index(); i < C::BLOCK_M * C::BLOCK_N; i += THREADS) {
        const int row = i % C::BLOCK_M;
        const int own = i / C::BLOCK_M;
        if (tile.row + row >= rows || tile.column + own >= C::N) continue;
        const float sum = image.sum_without_padding(weights, tile.row + row, tile.column + own);
        store(staging().sums[0][row], own, sum + load(biases(), own, C::HAS_BIAS), true);
      }
    }
  }

  // The grid follows the bound of a device size, so a CTA may have no tile.
  template <class Prologue, class Epilogue>
  DEVICE static void run(const A& a, const Matrices<C>& b, ColumnOperands<C> columns,
                         const TileScheduler<C>& tiles, const wgmma_gemm::Residual<C>& residual,
                         const Prologue& prologue, const Epilogue& epilogue) {
    await_previous_kernel();
    if (block_index() >= tiles.count()) return;
    const Tile<C> tile = tiles[block_index()];
    const int column = tile.column_of(thread_index());
    const bool has_column = C::HAS_BIAS && thread_index() < C::BLOCK_N;
    const auto scale = load(columns.scale, column, C::IS_SCALED && has_column && column < C::N);
    const auto bias = load(columns.bias, column, has_column && column < C::N);

    Pipeline<C, AReader, Prologue> pipeline = {
        {{a, C::IS_CONVOLUTION ? tile.column : tile.batch, tile.row, tiles.rows()}},
        {{b, tile.batch, tile.column, C::N}},
        prologue};
    pipeline.fill();
    // With a longer K, the SM's other CTA has work to do while this one waits for its residual.
    if (C::WHOLE_K <= 256) {
      EACH(pass, 2 * C::BLOCK_M / THREADS) residual.prefetch(tiles, tile, pass * THREADS / 2);
    }
    Warp<C> warp;
    warp.main_loop(pipeline);

    block_barrier();
    if (has_column) {
      scales()[thread_index()] = scale;
      biases()[thread_index()] = bias;
    }
    if (C::HAS_BIAS) block_barrier();
    if (C::IS_ZERO_PADDED && any_in_block(warp.has_met_non_finite())) {
      stage_without_padding(a, b, tile, tiles.rows());
    } else {
      warp.stage(staging(), scales(), biases());
    }
    block_barrier();
    run_epilogue(staging(), tiles, tile, 0, thread_index() / 32, C::WARPS, epilogue);
  }
};

}  // namespace mma_gemm
