// A GEMM for tens of rows against 16-bit, int8 or int4 weights, after Marlin (Frantar et al., 2024,
// arXiv:2408.11743). With that many rows, gemv.cuh would read more activations than weights, as it
// reads them again for each tile of 16 columns.
//
// A CTA takes its whole share of the columns at once, so it reads the activations once, and no sums
// pass between CTAs. A pipeline of cp.async brings both operands into shared memory. The warps
// share out the columns and each stage's K. As in gemv_mma.cuh, the weights are the A operand of
// mma.sync, and are dequantised in registers.
//
//   fill the pipeline with weights, while the previous kernel runs
//   await_previous_kernel(), and add the activations
//   for each K tile:  wait for it, barrier, start to load a later one, multiply
//   barrier, write the partial sums, barrier, add them and run the epilogue
//
// The Config has what gemm/packed_weights.cuh lists, and:
//   Result, HAS_BIAS, B_IS_WEIGHT, PAIR_DISTANCE          As in gemv.cuh.
//   BLOCK_M, TILES, WARPS_N, WARPS_K, RUNS, STAGES        As in multistage_layout.h.
#pragma once

#include <gemm/multistage_layout.h>

#include <arch/mma_sync.cuh>
#include <gemm/next_weights.cuh>
#include <gemm/packed_weights.cuh>
#include <gemm/paired_columns.cuh>

namespace multistage {

using packed_weights::Bytes16;

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Result = typename C::Result;
  using Column = PairedColumn<C::N, C::PAIR_DISTANCE>;
  using WeightRun = packed_weights::WeightRun<C>;

  static constexpr shared_layout::Multistage LAYOUT = {C::BITS,    C::BLOCK_M, C::TILES, C::WARPS_N,
                                                       C::WARPS_K, C::RUNS,    C::STAGES};
  static constexpr int WARPS = C::WARPS_N * C::WARPS_K, THREADS = 32 * WARPS;
  static constexpr u32 BLOCK_N = LAYOUT.block_n, BLOCK_K = LAYOUT.block_k, PLANES = LAYOUT.planes;
  static constexpr u32 K_TILES = (C::K + BLOCK_K - 1) / BLOCK_K;
  // A run of weights meets so many times 16 bytes of a row.
  static constexpr u32 RUN_K = WeightRun::WEIGHTS, EIGHTS = RUN_K / 8;
  static constexpr int STRIPS = C::BLOCK_M / 8;  // An instruction takes a strip of eight rows.
  static_assert(C::K % 8 == 0 && C::BLOCK_M % 8 == 0 && C::STAGES >= 2);

  // Where a lane of a quad finds its part of a column or a row. A warp reads eight neighbouring
  // ones of a plane, and writes to several planes, so the XOR keeps both free of bank conflicts.
  template <u32 LINES>
  DEVICE static u32 slot_of(u32 plane, u32 line, u32 lane) {
    return (plane * LINES + (line ^ plane % 8)) * 4 + lane;
  }

  struct Stage {
    Bytes16 *weights, *a;
    u32* scales;

    DEVICE static Stage of(u32 k_tile) {
      const int start = k_tile % C::STAGES * LAYOUT.stage_bytes;
      return {dynamic_shared<Bytes16>(start + LAYOUT.weights),
              dynamic_shared<Bytes16>(start + LAYOUT.a),
              dynamic_shared<u32>(start + LAYOUT.scales)};
    }
  };

  // Calls `visit(plane, line, lane)` for this thread's share of some planes. Neighbouring threads
  // take neighbouring bytes of a line.
  template <u32 COUNT, u32 LINES, class Visit>
  DEVICE static void for_own_slots(const Visit& visit) {
    constexpr u32 SLOTS = 4 * COUNT * LINES;
    EACH(round, int((SLOTS + THREADS - 1) / THREADS)) {
      const u32 i = thread_index() + round * THREADS;
      if (SLOTS % THREADS == 0 || i < SLOTS) visit(i / 4 % COUNT, i / 4 / COUNT, i % 4);
    }
  }

  // What a CTA takes. Whatever lies beyond an operand arrives as zeros.
  struct Work {
    const char* b;
    const Element* a;
    i64 pitch;
    u32 first_tile, first_row, rows;

    DEVICE void load_weights(u32 k_tile) const {
      const Stage to = Stage::of(k_tile);
      for_own_slots<PLANES, BLOCK_N>([&](u32 plane, u32 own, u32 lane) {
        const u32 column = Column::column_of(first_tile + own / 16, own % 16);
        const u32 run = (k_tile * PLANES + plane) * 4 + lane;
        const bool exists = column < C::N && (C::K % BLOCK_K == 0 || run * RUN_K < C::K);
        const char* from = b + (column < C::N ? column : 0) * i64(C::PITCH);
        const u32 slot = slot_of<BLOCK_N>(plane, own, lane), read = exists ? run : 0;
        cp_async_streamed(to.weights + slot, from + 16 * read, exists);
        if constexpr (C::BITS < 16) {
          const auto* scales = reinterpret_cast<const u32*>(from + C::SCALES_AT);
          cp_async_word(to.scales + slot, scales + read / (C::GROUP_SIZE / RUN_K), exists);
        }
      });
    }

    DEVICE void load_activations(u32 k_tile) const {
      const Stage to = Stage::of(k_tile);
      for_own_slots<PLANES * EIGHTS, C::BLOCK_M>([&](u32 plane, u32 row, u32 lane) {
        const u32 k = k_tile * BLOCK_K + (plane / EIGHTS * 4 + lane) * RUN_K + plane % EIGHTS * 8;
        const bool exists = row < rows && (C::K % BLOCK_K == 0 || k < C::K);
        cp_async(to.a + slot_of<C::BLOCK_M>(plane, row, lane),
                 a + (exists ? (first_row + row) * pitch + k : 0), exists);
      });
    }
  };

  using PartialSums = float[C::WARPS_K][C::WARPS_N * C::TILES][C::BLOCK_M][16];
  static_assert(sizeof(PartialSums) == LAYOUT.sum_bytes);
  DEVICE static PartialSums& partial_sums() { return *dynamic_shared<PartialSums>(0); }

  struct Warp {
    u32 n, k;        // Which of the warps that share the columns, and of those that share K.
    u32 quad, lane;  // The lane is in the quad.
    float sums[C::TILES][STRIPS][4] = {};

    DEVICE WeightRun own_run(const Stage& from, u32 plane, int tile, int half) const {
      const u32 slot = slot_of<BLOCK_N>(plane, 16 * (n * C::TILES + tile) + 8 * half + quad, lane);
      return {from.weights[slot], load(from.scales, slot, C::BITS < 16)};
    }

    DEVICE void multiply(const Stage& from) {
      EACH(run, C::RUNS) {
        const u32 plane = k * C::RUNS + run;
        WeightRun weights[C::TILES][2];
        EACH(i, 2 * C::TILES) weights[i / 2][i % 2] = own_run(from, plane, i / 2, i % 2);
        EACH(i, int(EIGHTS)) {
          Bytes16 x[STRIPS];
          EACH(m, STRIPS)
            x[m] = from.a[slot_of<C::BLOCK_M>(plane * EIGHTS + i, 8 * m + quad, lane)];
          EACH(tile, C::TILES) {
            multiply_eight(sums[tile], weights[tile][0].dequantised(i),
                           weights[tile][1].dequantised(i), x);
          }
        }
      }
    }

    // Eight weights of each of the lane's two columns, by as many activations of each strip.
    DEVICE static void multiply_eight(float (&to)[STRIPS][4], const Bytes16& near,
                                      const Bytes16& far, const Bytes16 (&x)[STRIPS]) {
      EACH(j, 2) {
        const u32 pairs[4] = {near.elements[2 * j], far.elements[2 * j], near.elements[2 * j + 1],
                              far.elements[2 * j + 1]};
        EACH(m, STRIPS) {
          mma_sync<Element>(to[m], pairs, x[m].elements[2 * j], x[m].elements[2 * j + 1]);
        }
      }
    }

    DEVICE void write_sums() const {
      EACH(tile, C::TILES) {
        EACH(i, 4 * STRIPS) {
          partial_sums()[k][n * C::TILES + tile][i / 4 * 8 + 2 * lane + i % 2]
                        [quad + i / 2 % 2 * 8] = sums[tile][i / 4][i % 4];
        }
      }
    }
  };

  // The rows of a tile are cut into parts, so that each warp has about one for the epilogue.
  static constexpr int PARTS_FOR_WARPS = C::WARPS_K / C::TILES, FEWEST_PARTS = C::BLOCK_M / 16;
  static constexpr int ROW_PARTS = PARTS_FOR_WARPS > FEWEST_PARTS ? PARTS_FOR_WARPS : FEWEST_PARTS;
  static_assert(C::BLOCK_M % (2 * ROW_PARTS) == 0);

  // See common/epilogue.cuh. A lane has one column of a tile, in every second row of a part.
  struct Fragment : Column {
    static constexpr int ITEMS = C::BLOCK_M / ROW_PARTS / 2, V = 1;

    const Work& work;
    u32 top;  // The lane's first row in the CTA.

    DEVICE void wait() const {}
    DEVICE i64 row(int k) const { return work.first_row + top + 2 * k; }

    template <class T>
    DEVICE void read(T (&to)[V], int k, int distance) const {
      const u32 column = distance == 0 ? this->own : this->own ^ 8;
      float sum = this->biases[distance != 0];
      EACH(i, C::WARPS_K)
        sum += partial_sums()[i][this->tile - work.first_tile][top + 2 * k][column];
      to[0] = op::cast<Result>(sum);
    }

    template <u32 FIRST, u32 COUNT>
    DEVICE bool exists(int k) const {
      return top + 2 * k < work.rows && this->template position<FIRST>(k) < COUNT;
    }
  };

  template <class Epilogue>
  DEVICE static void run_epilogue(const Work& work, const Result* bias, const Epilogue& epilogue) {
    NO_UNROLL for (u32 i = thread_index() / 32; i < BLOCK_N / 16 * ROW_PARTS; i += WARPS) {
      const u32 top = i % ROW_PARTS * 2 * Fragment::ITEMS;
      Fragment fragment{{work.first_tile + i / ROW_PARTS, thread_index() % 16},
                        work,
                        top + thread_index() % 32 / 16};
      if (fragment.tile >= Column::TILES || top >= work.rows) continue;
      if (C::HAS_BIAS) fragment.load_biases(bias);
      epilogue(fragment);
    }
  }

  // Neighbouring CTAs take the same columns of different rows, and share those weights in L2.
  template <class Epilogue>
  DEVICE static void run(const Element* a, i64 pitch, const char* b, const NextWeights& next,
                         const Result* bias, u32 rows, const Epilogue& epilogue) {
    constexpr u32 AHEAD = C::STAGES - 1;
    const u32 tiles_m = (rows + C::BLOCK_M - 1) / C::BLOCK_M;
    const u32 first_row = block_index() % tiles_m * C::BLOCK_M;
    const Work work = {b,         a,
                       pitch,     block_index() / tiles_m * (BLOCK_N / 16),
                       first_row, op::min<u32>(rows - first_row, C::BLOCK_M)};
    Warp warp = {thread_index() / 32 % C::WARPS_N, thread_index() / 32 / C::WARPS_N,
                 thread_index() % 32 / 4, thread_index() % 4};

    if (!C::B_IS_WEIGHT) await_previous_kernel();
    NO_UNROLL for (u32 k_tile = 0; k_tile < op::min(AHEAD, K_TILES); ++k_tile) {
      work.load_weights(k_tile);
    }
    if (C::B_IS_WEIGHT) await_previous_kernel();
    // Each K tile is one group of copies, even past the end. The first has the weights above too.
    NO_UNROLL for (u32 k_tile = 0; k_tile < AHEAD; ++k_tile) {
      if (k_tile < K_TILES) work.load_activations(k_tile);
      cp_async_commit();
    }
    NO_UNROLL for (u32 k_tile = 0; k_tile < K_TILES; ++k_tile) {
      cp_async_wait<AHEAD - 1>();
      block_barrier();  // The stage before this one is free now, too.
      if (k_tile + AHEAD < K_TILES) {
        work.load_weights(k_tile + AHEAD);
        work.load_activations(k_tile + AHEAD);
      } else if (k_tile + 1 == K_TILES && thread_index() < 32) {
        next.prefetch_by_lines();
      }
      cp_async_commit();
      warp.multiply(Stage::of(k_tile));
    }
    block_barrier();
    warp.write_sums();
    block_barrier();
    run_epilogue(work, bias, epilogue);
  }
};

}  // namespace multistage
