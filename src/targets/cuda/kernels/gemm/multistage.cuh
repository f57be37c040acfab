// A GEMM for tens of rows against 16-bit, int8 or int4 weights, after Marlin (Frantar et al., 2024,
// arXiv:2408.11743). With that many rows, gemv.cuh would read more activations than weights, as it
// reads them again for each tile of 16 columns.
//
// A CTA takes its whole share of the columns at once, so it reads the activations once, and no sums
// pass between CTAs. A pipeline of cp.async brings both operands into shared memory. The consumer
// warps share out the columns and each stage's K. As in gemv_mma.cuh, the operands are swapped.
//
// An SM has room for only so many copies in flight, and a warp that starts more must wait. So other
// warps start the copies than those that multiply.
//
//   producer warps                                  consumer warps
//   --------------                                  --------------
//   load weights, while the previous kernel runs
//   await_previous_kernel(), add the activations
//   wait for K tile n
//   ................................ barrier ................................
//   start to load a later K tile                    multiply K tile n
//   ........ after the last K tile: write the partial sums, add them, run the epilogue ........
//
// The Config has what gemm/packed_weights.cuh lists, and:
//   Result, HAS_BIAS, B_IS_WEIGHT, PAIR_DISTANCE          As in gemv.cuh.
//   BLOCK_M, TILES, WARPS_N, WARPS_K, RUNS, STAGES        As in multistage_layout.h.
//   USES_WGMMA                                            In place of mma.sync, for int4.
#pragma once

#include <gemm/multistage_consumer.cuh>

namespace multistage {

template <class Config>
struct Kernel {
  using C = Traits<Config>;
  using Element = typename C::Element;
  using Result = typename C::Result;
  using Column = typename C::Column;
  static constexpr int THREADS = C::LAYOUT.threads;

  using PartialSums = float[C::WARPS_K][C::WARPS_N * C::TILES][C::BLOCK_M][16];
  static_assert(sizeof(PartialSums) == C::LAYOUT.sum_bytes);
  DEVICE static PartialSums& partial_sums() { return *swizzled_shared<PartialSums>(0); }

  // The rows of a tile are cut into parts, so that each warp has about one for the epilogue.
  static constexpr int PARTS_FOR_WARPS = C::WARPS_K / C::TILES, FEWEST_PARTS = C::BLOCK_M / 16;
  static constexpr int ROW_PARTS = PARTS_FOR_WARPS > FEWEST_PARTS ? PARTS_FOR_WARPS : FEWEST_PARTS;
  static_assert(C::BLOCK_M % (2 * ROW_PARTS) == 0);

  // See common/epilogue.cuh. A lane has one column of a tile, in every second row of a part.
  struct Fragment : Column {
    static constexpr int ITEMS = C::BLOCK_M / ROW_PARTS / 2, V = 1;

    const Work<C>& work;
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
  DEVICE static void run_epilogue(const Work<C>& work, const Result* bias,
                                  const Epilogue& epilogue) {
    NO_UNROLL for (u32 i = thread_index() / 32; i < C::BLOCK_N / 16 * ROW_PARTS;
                   i += THREADS / 32) {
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
    const u32 tiles_m = (rows + C::BLOCK_M - 1) / C::BLOCK_M;
    const u32 first_row = block_index() % tiles_m * C::BLOCK_M;
    const u32 first_tile = block_index() / tiles_m * (C::BLOCK_N / 16);
    const u32 own_rows = op::min<u32>(rows - first_row, C::BLOCK_M);
    const Work<C> work = {b, a, pitch, first_tile, first_row, own_rows};
    const int number = warp_uniform(thread_index() / 32) - int(C::PRODUCERS / 32);
    const bool is_producer = number < 0;
    Consumer<C> consumer = {u32(number) % C::WARPS_N, u32(number) / C::WARPS_N,
                            thread_index() % 32 / 4, thread_index() % 4};

    is_producer ? work.fill_pipeline() : await_previous_kernel();
    NO_UNROLL for (u32 k_tile = 0; k_tile < C::K_TILES; ++k_tile) {
      block_barrier();
      is_producer ? work.produce(k_tile, next) : consumer.multiply({k_tile});
    }
    block_barrier();
    if (!is_producer) consumer.write_sums(partial_sums()[consumer.k]);
    block_barrier();
    run_epilogue(work, bias, epilogue);
  }
};

}  // namespace multistage
