// A back-to-back GEMM, as in CUTLASS's example of two fused tensor ops: a convolution with few
// filters, and the 1 x 1 convolution after it, which end a bottleneck block. The first GEMM's
// result stays in registers as the second's A operand, and the first runs while the second waits
// for DRAM.
//
// The warps have the roles that they have in gemm/wgmma_gemm.cuh, but a CTA takes all the columns
// of its rows. For each BLOCK_M rows, the operands' ring carries the convolution's K tiles, and
// then one more item for each BLOCK_N columns, with the second GEMM's weights.
//
// The Config has what gemm/wgmma_traits.cuh lists. K, the filter and wgmma() are the convolution's,
// and N is the second GEMM's. It also has:
//   MIDDLE           The convolution's N, which is the second GEMM's K.
//   HAS_FIRST_BIAS
#pragma once

#include <gemm/wgmma_gemm.cuh>

namespace back_to_back {

// See common/epilogue.cuh. A thread's part of 16 rows and 16 filters, on its way from the first
// GEMM's accumulators to the second's A operand. The two have the same layout.
template <class C>
struct OperandFragment {
  using Result = typename C::Result;
  static constexpr int ITEMS = 4, V = 2;

  const float* sums;
  const Result* bias;
  u32* operands;
  int first_row, rows, first_vector;

  DEVICE i64 row(int k) const { return first_row + k % 2 * 8; }
  DEVICE i64 at(int k) const { return first_vector + k / 2 * 4; }
  DEVICE bool is_filter(int k) const { return C::MIDDLE % 16 == 0 || at(k) < C::MIDDLE / V; }
  DEVICE bool has(int k) const { return is_filter(k) && row(k) < rows; }
  DEVICE void read(float (&to)[V], int k, int /*distance*/) const {
    load(to, bias, V * at(k), C::HAS_FIRST_BIAS && is_filter(k));
    EACH(e, V) to[e] = op::cast<Result>(to[e] + sums[V * k + e]);
  }
  DEVICE void write(const float (&x)[V], int k) const {
    operands[k] = is_filter(k) ? C::Element::pack(x[0], x[1]) : 0;
  }
};

template <class Config>
struct Kernel {
  using C = wgmma_gemm::Traits<Config>;
  using Fragment = wgmma_gemm::Fragment<C>;
  using OperandFragment = back_to_back::OperandFragment<C>;
  using Smem = wgmma_gemm::Shared<C>;
  using Consumer = wgmma_gemm::Consumer<C>;
  static constexpr int THREADS = C::THREADS;
  static constexpr int CONSUMER_REGISTERS = 160, OTHER_REGISTERS = 96;

  // The second GEMM's K, in panels of 128 bytes and in instructions.
  static constexpr int PANELS = (C::MIDDLE + 63) / 64, K_STEPS = (C::MIDDLE + 15) / 16;
  static_assert(C::BLOCK_M == 128 && C::BLOCK_N == 128 && PANELS <= 2,
                "a stage's tiles of A and B each hold one panel of the second GEMM's weights");
  static_assert(C::CLUSTER == 1 && !C::B_IS_RESIDENT && !C::IS_ZERO_PADDED && C::HALO == 0);

  DEVICE static auto& panel_of(u32 n, int panel) { return panel == 0 ? Smem::a(n) : Smem::b(n, 0); }

  DEVICE static void produce(wgmma_gemm::Producer<C> producer, const TensorMap& weights) {
    u32 n = 0;
    producer.tiles.for_each_row([&](int row) {
      producer.tile = {0, row, 0};
      producer.window = producer.im2col.window_of(row, 0);
      NO_UNROLL for (int k_tile = 0; k_tile < C::K_TILES; ++k_tile) {
        Smem::operands().acquire(n);
        producer.load_b(n, k_tile);
        producer.load_a(n, k_tile);
        ++n;
      }
      NO_UNROLL for (int column = 0; column < C::N; column += C::BLOCK_N) {
        Mbarrier& full = Smem::operands().full[n % C::STAGES];
        Smem::operands().acquire(n);
        full.arrive_and_expect_bytes(PANELS * sizeof(typename Smem::ATile));
        EACH(p, PANELS) tma_load(&panel_of(n, p), full, weights, {64 * p, column});
        ++n;
      }
    });
  }

  DEVICE static void second_gemm(Consumer& consumer, u32 (&a)[K_STEPS][4]) {
    using Element = typename C::Element;
    Smem::operands().wait(consumer.n);
    fence_registers(consumer.sums);
    fence_registers(a);
    wgmma_fence();
    EACH(i, K_STEPS) {
      const u64 b = k_major_descriptor(panel_of(consumer.n, i / 4), 0, i % 4);
      if (i == 0) wgmma_rs<Element, 0, true>(consumer.sums, a[i], b);
      if (i > 0) wgmma_rs<Element, 1, true>(consumer.sums, a[i], b);
    }
    wgmma_commit();
    wgmma_wait();
    consumer.release(consumer.n++);
    fence_registers(consumer.sums);
  }

  // `between` is the convolution's own epilogue.
  template <class Between, class Epilogue>
  DEVICE static void run(const TensorMap& a, const TensorMap& b,
                         wgmma_gemm::ColumnOperands<C> columns,
                         const wgmma_gemm::TileScheduler<C>& tiles, const Im2col<C>& im2col,
                         const wgmma_gemm::Residual<C>& residual, const TensorMap& weights,
                         const typename C::Result* first_bias, const Between& between,
                         const Epilogue& epilogue) {
    const int warp = warp_index();
    const int lane = threadIdx.x % 32;
    if (threadIdx.x == 0) Smem::init_barriers();
    if (threadIdx.x == 32) {
      a.prefetch();
      b.prefetch();
      weights.prefetch();
    }
    __syncthreads();
    await_previous_kernel();
    u32 m = 0;  // The tile's number among this CTA's.
    if (warp < C::CONSUMER_WARPS) {
      take_registers<CONSUMER_REGISTERS>();
      Consumer consumer{warp, lane};
      tiles.for_each_row([&](int row) {
        float sums[8 * K_STEPS] = {};
        consumer.main_loop(sums, nullptr);
        u32 operands[K_STEPS][4];
        EACH(i, K_STEPS) {
          between(OperandFragment{sums + 8 * i, first_bias, operands[i], row + 16 * warp + lane / 4,
                                  tiles.results, 8 * i + lane % 4});
        }
        // Otherwise the last tile's accumulators would hold their registers through the first GEMM.
        EACH(i, Consumer::ACCUMULATORS) consumer.sums[i] = 0;
        NO_UNROLL for (int column = 0; column < C::N; column += C::BLOCK_N) {
          consumer.load_scale_bias(columns, {0, row, column}, m);
          residual.prefetch(tiles, {0, row, column});
          second_gemm(consumer, operands);
          consumer.stage(m++, im2col, tiles, {0, row, column});
        }
      });
      return;
    }
    give_up_registers<OTHER_REGISTERS>();
    if (warp == C::CONSUMER_WARPS) {
      if (elect_one()) produce({a, b, tiles, im2col}, weights);
    } else {
      tiles.for_each_row([&](int row) {
        NO_UNROLL for (int column = 0; column < C::N; column += C::BLOCK_N) {
          wgmma_gemm::run_epilogue(Smem::staging(m), tiles, {0, row, column}, m,
                                   warp - C::CONSUMER_WARPS - 1, C::EPILOGUE_WARPS, epilogue);
          wgmma_gemm::wait_for_staging<C>(m);
          __syncwarp();
          Smem::staged().release(m);
          ++m;
        }
      });
    }
  }
};

}  // namespace back_to_back
