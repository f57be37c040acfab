// A GEMV, or skinny GEMM, for a few rows against 16-bit, int8 or int4 weights. It is bound by
// memory bandwidth, so all that matters is that the weights never stop streaming.
//
// Persistent CTAs take tiles of 16 columns over the whole of K, so no sums pass between CTAs.
//
//   one producer warp            WARPS consumer warps              one epilogue warp
//   -----------------            --------------------              -----------------
//   TMA fills the ring, while
//   the previous kernel runs
//   ............... all: await_previous_kernel(), put A in shared memory, barrier ...............
//   weight_ring.acquire(n)
//   TMA loads K tile n     --->  weight_ring.wait(n)
//                                mma.sync on a share of it
//                          <---  weight_ring.release(n)
//                                ... after the last K tile:
//                                sum_ring.acquire(m)               load a residual, and the like
//                                write partial sums
//                                sum_ring.submit(m)          --->  sum_ring.wait(m)
//                                                                  add them, and run the epilogue
//   prefetch the next weights                                <---  sum_ring.release(m)
//
// The Config has what gemm/packed_weights.cuh lists, and:
//   HAS_TMA          Without it, the producer's lanes load the same boxes with cp.async.
//   Result, HAS_BIAS
//   B_IS_WEIGHT      Whether no kernel writes B, so that it can be loaded early.
//   BLOCK_M          The most rows.
//   WARPS, STAGES
//   SCALE_WORDS      How many of a column's scales are loaded with each K tile.
//   A_IS_IN_SHARED   Whether each CTA first copies or computes all of A into shared memory.
//   PAIR_DISTANCE    See gemm/paired_columns.cuh.
#pragma once

#include <arch/tma.cuh>
#include <gemm/gemv_mma.cuh>
#include <gemm/next_weights.cuh>
#include <gemm/paired_columns.cuh>

namespace gemv {

// Stands in for a tensor map.
struct WordMatrix {
  const u32* start;
  u32 words, rows, pitch;  // A row is read in whole chunks of four words.
};

// For the producer warp. What lies beyond the matrix arrives as zeros.
template <int ROWS, int WORDS, class Barrier>
DEVICE void load_box(u32 (&to)[ROWS][WORDS], Barrier&, const WordMatrix& from, u32 word, u32 row) {
  constexpr u32 PER_ROW = WORDS / 4;
  const u32* corner = from.start + i64(row) * from.pitch + word;
  EACH(round, int((ROWS * PER_ROW + 31) / 32)) {
    const u32 i = 32 * round + thread_index() % 32;
    const u32 r = i / PER_ROW;
    const u32 w = i % PER_ROW * 4;
    if (r < ROWS) {
      cp_async_whole_lines(&to[r][w], corner + (r * from.pitch + w),
                           row + r < from.rows && word + w < from.words);
    }
  }
}

// For one of its lanes.
template <int ROWS, int WORDS, class Barrier>
DEVICE void load_box(u32 (&to)[ROWS][WORDS], Barrier& full, const TensorMap& from, u32 word,
                     u32 row) {
  tma_load_evict_first(to, full, from, word, row);
}

template <class Config>
struct Kernel {
  using C = Traits<Config>;
  using Element = typename C::Element;
  using Result = typename C::Result;
  static constexpr int PRODUCER_WARP = C::WARPS, THREADS = 32 * (C::WARPS + 2);
  using Column = PairedColumn<C::N, C::PAIR_DISTANCE>;
  static constexpr u32 TILES = Column::TILES;

  struct Weights {
    // Matrices of words, with a row for each column of B.
    Either<C::HAS_TMA, const TensorMap&, WordMatrix> values, scales;
    NextWeights next;
  };

  using Sums = float[C::WARPS][C::BLOCK_M][16];
  using WeightRing = Ring<C::STAGES>;
  using SumRing = Ring<C::Layout::SUM_STAGES, true>;
  static_assert(sizeof(WeightTile<C>) == C::LAYOUT.stage_bytes);
  static_assert(sizeof(WeightRing) <= C::STAGES * C::Layout::RING_STAGE_BYTES);

  DEVICE static WeightTile<C>& weight_tile(u32 n) {
    return dynamic_shared<WeightTile<C>>(C::LAYOUT.weights)[n % C::STAGES];
  }
  DEVICE static Bytes16* shared_a() { return dynamic_shared<Bytes16>(C::LAYOUT.a); }
  DEVICE static Sums& sums(u32 m) {
    return dynamic_shared<Sums>(C::LAYOUT.sums)[m % C::Layout::SUM_STAGES];
  }
  DEVICE static WeightRing& weight_ring() {
    return *dynamic_shared<WeightRing>(C::LAYOUT.weight_ring);
  }
  DEVICE static SumRing& sum_ring() { return *dynamic_shared<SumRing>(C::LAYOUT.sum_ring); }

  // What a CTA does: every `stride`th tile, on all the rows.
  struct Work {
    u32 first_tile, stride, rows;

    DEVICE u32 tile(u32 m) const { return first_tile + m * stride; }
  };

  // Loads the items [first, last) of the ring.
  DEVICE static void produce(const Work& work, const Weights& b, u32 first, u32 last) {
    NO_UNROLL for (u32 n = first; n < last && work.tile(n / C::K_TILES) < TILES; ++n) {
      WeightTile<C>& to = weight_tile(n);
      auto& full = weight_ring().full[n % C::STAGES];
      weight_ring().acquire(n);
      if (!C::HAS_TMA || elect_one()) {
        EACH(i, 2) {
          const u32 column = Column::column_of(work.tile(n / C::K_TILES), 8 * i);
          load_box(to.values[i], full, b.values, n % C::K_TILES * C::COLUMN_WORDS, column);
          if (C::IS_PACKED) {
            load_box(to.scales[i], full, b.scales, C::first_scale(n % C::K_TILES), column);
          }
        }
      }
      C::HAS_TMA ? weight_ring().submit(n) : weight_ring().submit_cp_async(n);
      if (work.tile((n + 1) / C::K_TILES) >= TILES) b.next.prefetch_by_lines();
    }
  }

  DEVICE static void consume(const Work& work, const Bytes16* a, i64 pitch) {
    Either<C::BITS == 4 && C::BLOCK_M <= 2, Int4Consumer<C>, Consumer<C>> consumer{a, pitch,
                                                                                   work.rows};
    NO_UNROLL for (u32 m = 0, n = 0; work.tile(m) < TILES; ++m) {
      NO_UNROLL for (u32 k_tile = 0; k_tile < C::K_TILES; ++k_tile) {
        consumer.load_activations(k_tile);
        weight_ring().wait(n);
        consumer.add(weight_tile(n), k_tile);
        // The arrival could otherwise overtake the loads above, and TMA overwrite what they read.
        fence_async_proxy();
        weight_ring().release(n);
        ++n;
      }
      sum_ring().acquire(m);
      consumer.flush(sums(m)[thread_index() / 32]);
      sum_ring().submit(m);
    }
  }

  // See common/epilogue.cuh. A lane has one column of the tile, in every second row.
  struct Fragment : Column {
    static constexpr int ITEMS = (C::BLOCK_M + 1) / 2, V = 1;

    const Work& work;
    u32 m;

    DEVICE void wait() const { sum_ring().wait(m); }
    DEVICE static u32 tile_row(int k) { return thread_index() % 32 / 16 + 2 * k; }
    DEVICE i64 row(int k) const { return tile_row(k); }

    template <class T>
    DEVICE void read(T (&to)[V], int k, int distance) const {
      const u32 column = distance == 0 ? this->own : this->own ^ 8;
      float sum = this->biases[distance != 0];
      if (tile_row(k) < work.rows) {
        EACH(warp, C::WARPS) sum += sums(m)[warp][tile_row(k)][column];
      }
      to[0] = op::cast<Result>(sum);
    }

    template <u32 FIRST, u32 COUNT>
    DEVICE bool exists(int k) const {
      return tile_row(k) < work.rows && this->template position<FIRST>(k) < COUNT;
    }
  };

  template <class Epilogue>
  DEVICE static void run_epilogue(const Work& work, const Result* bias, const Epilogue& epilogue) {
    NO_UNROLL for (u32 m = 0; work.tile(m) < TILES; ++m) {
      Fragment fragment{{work.tile(m), thread_index() % 16}, work, m};
      if (C::HAS_BIAS) fragment.load_biases(bias);
      epilogue(fragment);
      fragment.wait();
      sum_ring().release(m);
    }
  }

  // The prologue that only copies A.
  struct CopyRow {
    const Element* a;
    i64 pitch;

    DEVICE void operator()(Element* to, u32 row) const {
      await_previous_kernel();
      constexpr int COUNT = (C::K / 8 + THREADS - 1) / THREADS;
      const ThreadTile<THREADS> tile{thread_index(), C::K / 8};
      Bytes16 held[COUNT];
      EACH(k, COUNT) {
        held[k] = load(reinterpret_cast<const Bytes16*>(a + row * pitch), tile.at(k), tile.has(k));
      }
      EACH(k, COUNT) {
        if (tile.has(k)) reinterpret_cast<Bytes16*>(to + row * C::K)[tile.at(k)] = held[k];
      }
    }
  };

  // With A_IS_IN_SHARED, the whole CTA calls `prologue(to, row)` for each row. It must await the
  // previous kernel, and then write that row of A. It may be a norm.
  template <class Prologue, class Epilogue>
  DEVICE static void run(const Element* a, i64 pitch, const Weights& b, const Result* bias,
                         u32 rows, const Prologue& prologue, const Epilogue& epilogue) {
    const Work work = {block_index(), block_count(), rows};
    const u32 warp = thread_index() / 32;
    if (thread_index() == 0) {
      C::HAS_TMA ? weight_ring().init(1, C::WARPS) : weight_ring().init_for_cp_async(1, C::WARPS);
      sum_ring().init(C::WARPS, 1);
      fence_mbarrier_init();
    }
    block_barrier();
    if (!C::B_IS_WEIGHT) await_previous_kernel();
    if (warp == PRODUCER_WARP) produce(work, b, 0, C::STAGES);
    if constexpr (C::A_IS_IN_SHARED) {
      NO_UNROLL for (u32 row = 0; row < rows; ++row) {
        prologue(reinterpret_cast<Element*>(shared_a()), row);
      }
      block_barrier();
    } else {
      await_previous_kernel();
    }
    if (warp == PRODUCER_WARP) {
      produce(work, b, C::STAGES, ~0U);
      if (!C::HAS_TMA) cp_async_wait_all();
      return;
    }
    if (warp > PRODUCER_WARP) return run_epilogue(work, bias, epilogue);
    if constexpr (C::A_IS_IN_SHARED) {
      consume(work, shared_a(), C::K / 8);
    } else {
      consume(work, reinterpret_cast<const Bytes16*>(a), pitch / 8);
    }
  }
};

}  // namespace gemv
