// A GEMM or implicit GEMM with float32's accuracy and range on sm_90a's tensor cores: D = A B +
// bias.
//
// It is a cheaper form of 3xTF32 (Ootomo and Yokota, 2022, arXiv:2203.03341). The tensor cores
// truncate a float x to TF32, and lose a residual x'. So a b is their TF32 product plus a b' + a'
// b, and that small correction needs only bfloat16. A word that holds (a, a'), against one that
// holds (b', b), makes it a single bfloat16 wgmma with the same layout as the TF32 one.
//
// The kernel computes the transpose of D, with B in registers, so B may lie either way in memory.
// CTAs are persistent and warp-specialised:
//
//   one producer warp      three correcting warps       two consumer warpgroups
//   -----------------      ----------------------       -----------------------
//   ring.acquire(n)
//   TMA loads A, B   --->  ring.wait(n)                 ring.wait(n)
//                          write (a, a') beside A       read B, and make (b', b)
//                          corrected[n].arrive    --->  corrected[n].wait
//                                                       wgmma, half of the columns each
//                    <--------------------------------  ring.release(n)
//
// The Config has what conv/im2col.cuh lists, B_IS_K_MAJOR, IS_CONVOLUTION, and SHARED_BYTES, which
// is what the launch provides.
#pragma once

#include <arch/tf32.cuh>
#include <arch/wgmma.cuh>
#include <conv/im2col.cuh>

namespace fp32_gemm {

constexpr int BLOCK = 128, BLOCK_K = 32, STAGES = 4;  // A tile of D is square.
constexpr int CONSUMER_WARPS = 8, CORRECTING_WARPS = 3;
constexpr int CONSUMER_REGISTERS = 224, PRODUCER_REGISTERS = 56;

// Packs a float and its TF32 residual as two bfloat16s. An infinity must not meet a zero here, so
// it saturates: the TF32 product alone keeps the result infinite.
template <bool RESIDUAL_FIRST>
DEVICE u32 correction(u32 word) {
  const auto x = bit_cast<float>(word);
  const float lost = tf32_residual(word);
  const float residual = op::is_nan(lost) ? 0 : lost;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;"
      : "=r"(word)
      : "f"(RESIDUAL_FIRST ? residual : x), "f"(RESIDUAL_FIRST ? x : residual));
  return word;
}

template <class C>
struct Kernel {
  static constexpr int THREADS = 32 * (CONSUMER_WARPS + 1 + CORRECTING_WARPS);
  static constexpr int TAPS = Im2col<C>::TAPS;
  static constexpr int K_TILES = (C::K + BLOCK_K - 1) / BLOCK_K * TAPS;
  static constexpr int TILES_N = (C::N + BLOCK - 1) / BLOCK;

  struct Shared {
    Swizzled<BLOCK, 1> a[STAGES], corrections[STAGES];
    Swizzled<C::B_IS_K_MAJOR ? BLOCK : BLOCK_K, C::B_IS_K_MAJOR ? 1 : BLOCK / 32> b[STAGES];
    Ring<STAGES> ring;
    Mbarrier corrected[STAGES];
  };
  static_assert(sizeof(Shared) <= C::SHARED_BYTES);
  DEVICE static Shared& shared() { return *swizzled_shared<Shared>(0); }

  // Calls `visit(row, column)` for each tile of this CTA. The rasterisation is grouped: GROUP_M
  // rows of tiles are walked column by column, so that the tiles in flight share their operands in
  // L2.
  template <class Visit>
  DEVICE static void for_each_tile(int rows, const Visit& visit) {
    constexpr u32 GROUP_M = 8;
    const u32 tiles_m = u32(rows + BLOCK - 1) / BLOCK;
    NO_UNROLL for (u32 t = blockIdx.x; t < tiles_m * TILES_N; t += gridDim.x) {
      const u32 top = t / (GROUP_M * TILES_N) * GROUP_M;
      const u32 height = op::min(tiles_m - top, GROUP_M);
      const u32 in_group = t - top * TILES_N;
      visit(int(top + in_group % height) * BLOCK, int(in_group / height) * BLOCK);
    }
  }

  DEVICE static void produce(const TensorMap& a, const TensorMap& b, int rows,
                             const Im2col<C>& im2col) {
    u32 n = 0;
    for_each_tile(rows, [&](int row, int column) {
      const WindowOrigin window = C::IS_CONVOLUTION ? im2col.window_of(row, 0) : WindowOrigin{};
      NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile) {
        const int k = k_tile / TAPS * BLOCK_K;
        const int tap = k_tile % TAPS;
        Mbarrier& full = shared().ring.full[n % STAGES];
        shared().ring.acquire(n);
        if constexpr (!C::IS_CONVOLUTION) {
          load_tile<float>(shared().a[n % STAGES], full, a, k, row);
        } else if (elect_one()) {
          full.expect_bytes(sizeof(shared().a[0]));
          tma_load_im2col<C::AXES>(&shared().a[n % STAGES], full, a,
                                   {window.channel + k, window.x, window.y, window.z, window.image},
                                   Im2col<C>::offset_of(tap));
        }
        load_tile<float>(shared().b[n % STAGES], full, b, C::B_IS_K_MAJOR ? k : column,
                         C::B_IS_K_MAJOR ? column : k, tap);
        shared().ring.submit(n);
        ++n;
      }
    });
  }

  // The corrections keep A's layout, so the swizzle does not matter here.
  DEVICE static void correct(int thread, int rows) {
    constexpr int CHUNKS = BLOCK * 8, STRIDE = 32 * CORRECTING_WARPS, BATCH = 4;
    u32 n = 0;
    for_each_tile(rows, [&](int, int) {
      NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile) {
        const auto* from = reinterpret_cast<const uint4*>(&shared().a[n % STAGES]);
        auto* to = reinterpret_cast<uint4*>(&shared().corrections[n % STAGES]);
        shared().ring.wait(n);
        UNROLL for (int first = 0; first < CHUNKS; first += BATCH * STRIDE) {
          const auto at = [&](int i) { return first + i * STRIDE + thread % STRIDE; };
          uint4 x[BATCH];
          EACH(i, BATCH) {
            if (at(i) < CHUNKS) x[i] = from[at(i)];
          }
          EACH(i, BATCH) {
            if (at(i) >= CHUNKS) continue;
            to[at(i)] = {correction<false>(x[i].x), correction<false>(x[i].y),
                         correction<false>(x[i].z), correction<false>(x[i].w)};
          }
        }
        fence_async_proxy();
        __syncwarp();
        shared().corrected[n % STAGES].arrive_warp();
        ++n;
      }
    });
  }

  // A thread holds two of the tile's columns, and two of every eight rows.
  struct Consumer {
    const u32 warp, lane;
    u32 n = 0;

    // Any columns will do. These let a warp read B with no bank conflict.
    DEVICE int own_column(int which) const {
      const u32 quad = lane / 4;
      if (C::B_IS_K_MAJOR) return 16 * warp + 8 * which + quad;
      return warp / 2 * 32 + warp % 2 * 8 + quad / 2 % 2 * 16 + quad / 4 * 4 + quad % 2 * 2 + which;
    }

    DEVICE const u32* word_of_b(u32 panel, u32 row, u32 word) const {
      const uint4& chunk = shared().b[n % STAGES].panel[panel][row][word / 4 ^ row % 8];
      return reinterpret_cast<const u32*>(&chunk) + word % 4;
    }

    DEVICE void read_b(u32 (&b)[BLOCK_K / 2]) const {
      EACH(i, BLOCK_K / 4) {
        const u32 k = 4 * i + lane % 4;
        const u32 column = own_column(0);
        if constexpr (C::B_IS_K_MAJOR) {
          EACH(j, 2) b[2 * i + j] = *word_of_b(0, own_column(j), k);
        } else {
          // If this is one u64, ptxas 13.0 gives the wgmma its low half twice.
          asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                       : "=r"(b[2 * i]), "=r"(b[2 * i + 1])
                       : "r"(shared_address(word_of_b(column / 32, k, column % 32)))
                       : "memory");
        }
      }
    }

    // The tensor cores truncate their sums too, which would add up over a long K. So each K tile
    // starts from zero, with its smallest terms, and the caller adds it in float32.
    DEVICE void multiply_k_tile(float (&part)[BLOCK / 2]) {
      u32 b[BLOCK_K / 2], corrections[BLOCK_K / 2];
      shared().ring.wait(n);
      read_b(b);
      EACH(i, BLOCK_K / 2) corrections[i] = correction<true>(b[i]);
      shared().corrected[n % STAGES].wait(n / STAGES & 1);
      fence_registers(b);
      fence_registers(corrections);
      fence_registers(part);
      wgmma_fence();
      const auto of_a = [&](int i) {
        return k_major_descriptor(shared().corrections[n % STAGES], 0, i);
      };
      wgmma_rs<bfloat, 0, true>(part, corrections, of_a(0));
      UNROLL for (int i = 1; i < 4; ++i) {
        wgmma_rs<bfloat, 1, true>(part, corrections + 4 * i, of_a(i));
      }
      EACH(i, 4) {
        wgmma_rs<float, 1, true>(part, b + 4 * i, k_major_descriptor(shared().a[n % STAGES], 0, i));
      }
      wgmma_commit();
      wgmma_wait();
      fence_registers(part);
      shared().ring.release(n++);
    }

    DEVICE void run(const float* bias, float* result, int rows) {
      float part[BLOCK / 2] = {};
      for_each_tile(rows, [&](int first_row, int first_column) {
        float sums[BLOCK / 2] = {};
        NO_UNROLL for (int k_tile = 0; k_tile < K_TILES; ++k_tile) {
          multiply_k_tile(part);
          EACH(i, BLOCK / 2) sums[i] += part[i];
        }
        const int columns[2] = {first_column + own_column(0), first_column + own_column(1)};
        float biases[2];
        EACH(j, 2) biases[j] = load(bias, columns[j], bias && columns[j] < C::N);
        EACH(i, BLOCK / 4) {
          const int row = first_row + i / 2 * 8 + lane % 4 * 2 + i % 2;
          const int at = i / 2 * 4 + i % 2;
          const float pair[2] = {sums[at] + biases[0], sums[at + 2] + biases[1]};
          if constexpr (!C::B_IS_K_MAJOR && C::N % 2 == 0) {
            store(result, i64(row) * C::N + columns[0], pair, row < rows && columns[0] < C::N);
          } else {
            EACH(j, 2) {
              store(result, i64(row) * C::N + columns[j], pair[j], row < rows && columns[j] < C::N);
            }
          }
        }
      });
    }
  };

  // `bias` may be null. The grid has at most one CTA for each tile.
  DEVICE static void run(const TensorMap& a, const TensorMap& b, const float* bias, float* result,
                         int rows, const Im2col<C>& im2col) {
    const int warp = warp_index();
    if (threadIdx.x == 0) {
      shared().ring.init(1, CONSUMER_WARPS);
      EACH(i, STAGES) shared().corrected[i].init(CORRECTING_WARPS);
    }
    fence_async_proxy();
    __syncthreads();
    await_previous_kernel();
    if (warp >= CONSUMER_WARPS) {
      give_up_registers<PRODUCER_REGISTERS>();
      if (warp == CONSUMER_WARPS) {
        produce(a, b, rows, im2col);
      } else {
        correct(threadIdx.x - 32 * (CONSUMER_WARPS + 1), rows);
      }
    } else {
      take_registers<CONSUMER_REGISTERS>();
      Consumer{u32(warp), threadIdx.x % 32}.run(bias, result, rows);
    }
  }
};

}  // namespace fp32_gemm
