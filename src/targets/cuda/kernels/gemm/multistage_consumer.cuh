// A consumer warp of multistage.cuh. It dequantises TILES tiles of 16 columns in registers, which
// makes them the A operand. The rows are the B operand.
#pragma once

#include <gemm/multistage_stages.cuh>

namespace multistage {

template <class C>
struct Consumer {
  using Element = typename C::Element;
  static constexpr int STRIPS = C::BLOCK_M / 8;  // Of eight rows, each with four sums in a lane.

  u32 n, k;        // Which of the warps that share the columns, and of those that share K.
  u32 quad, lane;  // The lane is in the quad.
  float sums[C::TILES][4 * STRIPS] = {};

  DEVICE u32 column_of(int tile, int half) const {
    return 16 * (n * C::TILES + tile) + 8 * half + quad;
  }

  // As in gemv_mma.cuh, a lane takes a whole run, and loads the activations at the same K.
  DEVICE void multiply_by_mma_sync(Stage<C> from) {
    EACH(round, C::RUNS) {
      const u32 run = (k * C::RUNS + round) * 4 + lane;
      WeightRun<C> weights[C::TILES][2];
      EACH(tile, C::TILES) {
        EACH(half, 2) weights[tile][half] = from.weight_run(column_of(tile, half), run);
      }
      EACH(i, int(C::EIGHTS)) {
        Bytes16 x[STRIPS];
        EACH(m, STRIPS) x[m] = from.activations(8 * m + quad, run * C::EIGHTS + i);
        EACH(tile, C::TILES) {
          multiply_eight(sums[tile], weights[tile][0].dequantised(i),
                         weights[tile][1].dequantised(i), x);
        }
      }
    }
  }

  // Eight weights of each of the lane's two columns, by as many activations of each strip.
  DEVICE static void multiply_eight(float* to, const Bytes16& near, const Bytes16& far,
                                    const Bytes16 (&x)[STRIPS]) {
    EACH(j, 2) {
      const u32 pairs[4] = {near.elements[2 * j], far.elements[2 * j], near.elements[2 * j + 1],
                            far.elements[2 * j + 1]};
      EACH(m, STRIPS) {
        mma_sync<Element>(to + 4 * m, pairs, x[m].elements[2 * j], x[m].elements[2 * j + 1]);
      }
    }
  }

  // On Hopper, the time of mma.sync adds to that of dequantising, while wgmma runs beside it. But
  // wgmma reads the activations in their own order. So the lanes of a quad all load the same run,
  // and each takes one pair of every eight weights.
  DEVICE void multiply_by_wgmma(Stage<C> from) {
    static_assert(C::BITS == 4 && C::TILES == 1 && C::WARPS_N % 4 == 0);
    fence_async_proxy();  // The producers have written the stage through the generic proxy.
    fence_registers(sums);
    EACH(round, 4 * C::RUNS) {
      const u32 run = k * 4 * C::RUNS + round;
      const WeightRun<C> halves[2] = {from.weight_run(column_of(0, 0), run),
                                      from.weight_run(column_of(0, 1), run)};
      u32 pairs[2 * C::EIGHTS];
      EACH(i, int(2 * C::EIGHTS)) pairs[i] = halves[i % 2].dequantised_pair(i / 2, lane);
      fence_registers(pairs);
      wgmma_fence();
      EACH(j, 2) {
        wgmma_rs<Element, 1, true>(sums[0], pairs + 4 * j,
                                   k_major_descriptor(from.panels(), 0, 2 * run + j));
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
    wgmma_wait();
    fence_registers(sums);
  }

  DEVICE void multiply(Stage<C> from) {
    if constexpr (C::USES_WGMMA) {
      multiply_by_wgmma(from);
    } else {
      multiply_by_mma_sync(from);
    }
  }

  DEVICE void write_sums(float (&to)[C::WARPS_N * C::TILES][C::BLOCK_M][16]) const {
    EACH(tile, C::TILES) {
      EACH(i, 4 * STRIPS) {
        to[n * C::TILES + tile][i / 4 * 8 + 2 * lane + i % 2][quad + i / 2 % 2 * 8] = sums[tile][i];
      }
    }
  }
};

}  // namespace multistage
