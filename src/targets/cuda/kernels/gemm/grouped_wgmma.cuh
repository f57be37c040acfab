// A grouped GEMM of 16-bit floats for sm_90a, on the tiles of gemm/grouped_tiles.cuh.
//
// A group has about a hundred rows even in a long prompt, so the time is that of reading the
// weights. A tile is tall enough for all of a usual group's rows, and wide, so that few CTAs read
// those again. CTAs are persistent, and load their next tile while they store the last.
//
//   one producer warpgroup                       three consumer warpgroups
//   ----------------------                       -------------------------
//   ring.acquire(n)
//   TMA loads K tile n of the weights
//   cp.async gathers that of the rows     --->   ring.wait(n)
//                                                wgmma on 64 rows each, if the tile has those
//                                         <---   ring.release(n)
//                                                ... after the last K tile: scatter the rows
//
// The Config has Element, N and K. Both are multiples of 8.
#pragma once

#include <arch/wgmma.cuh>
#include <gemm/grouped_tiles.cuh>

namespace grouped_wgmma {

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Tile = grouped_tiles::Tile;
  static constexpr int CONSUMERS = 3, THREADS = 128 * (CONSUMERS + 1), STAGES = 4;
  static constexpr int BLOCK_M = 64 * CONSUMERS, BLOCK_N = 256, BLOCK_K = 64, N = C::N, K = C::K;
  static constexpr int TILES_N = (N + BLOCK_N - 1) / BLOCK_N, K_TILES = (K + BLOCK_K - 1) / BLOCK_K;
  // For one instruction of the whole width, ptxas wants more registers than a thread starts with.
  static constexpr int HALVES = 2, WGMMA_N = BLOCK_N / HALVES;

  struct Problem {
    const TensorMap& weights;
    i64 most_tiles;
    const Element* input;
    const int* order;
    const void* tiles;
    Element* result;
    i64 experts_per_row;  // The rows of the result for each row of the input.
  };

  struct Shared {
    Swizzled<BLOCK_M, 1> a[STAGES];
    Swizzled<BLOCK_N, 1> b[STAGES];
    Ring<STAGES> ring;
  };
  DEVICE static Shared& shared() { return *swizzled_shared<Shared>(0); }

  // Calls `visit(tile, its first column, its first item of the ring)` for this CTA's tiles.
  template <class Visit>
  DEVICE static void for_each_tile(const Problem& p, const Visit& visit) {
    u32 n = 0;
    NO_UNROLL for (u32 t = block_index(); t < u32(p.most_tiles) * TILES_N; t += block_count()) {
      Tile tile = static_cast<const Tile*>(p.tiles)[t / TILES_N];
      tile.count = warp_uniform(tile.count);
      if (tile.count == 0) return;
      visit(tile, int(t % TILES_N) * BLOCK_N, n);
      n += K_TILES;
    }
  }

  // Eight threads copy one line. Lines beyond the tile's rows keep what they held, as their results
  // are never stored.
  DEVICE static void produce(const Problem& p, const Tile& tile, int first_column, u32 n) {
    constexpr int PASS = 128 / 8, PASSES = BLOCK_M / PASS;
    const int top = thread_index() % 128 / 8, chunk = thread_index() % 8;
    int sources[PASSES];
    EACH(i, PASSES) sources[i] = tile.row_at(p.order, top + i * PASS);
    EACH(i, PASSES) sources[i] = sources[i] < 0 ? -1 : sources[i] / int(p.experts_per_row);
    NO_UNROLL for (int k = 0; k < K; k += BLOCK_K, ++n) {
      shared().ring.acquire(n);
      if (warp_index() == 4 * CONSUMERS) {
        load_tile<Element>(shared().b[n % STAGES], shared().ring.full[n % STAGES], p.weights, k,
                           first_column, tile.group);
      }
      const bool exists = k + 8 * chunk < K;
      const Element* const terms = p.input + (exists ? k + 8 * chunk : 0);
      EACH(i, PASSES) {
        if (sources[i] < 0) continue;
        cp_async(&shared().a[n % STAGES].panel[0][top + i * PASS][chunk ^ top % 8],
                 terms + i64(sources[i]) * K, exists);
      }
      shared().ring.submit_cp_async(n);
    }
  }

  // A 4 x 4 transpose within a quad: word j of lane i becomes word i of lane j.
  DEVICE static void transpose_in_quad(u32 (&words)[4]) {
    UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
      const bool is_upper = thread_index() & distance;
      EACH(low, 4) {
        if (low & distance) continue;
        const u32 first = words[low];
        const u32 second = words[low + distance];
        const u32 got = shuffle_xor(ALL_LANES, is_upper ? first : second, distance);
        words[low] = is_upper ? got : first;
        words[low + distance] = is_upper ? second : got;
      }
    }
  }

  // Of every 8 columns a thread has 2. It trades those within its quad, to store 8 at once.
  DEVICE static void scatter(const Problem& p, const float (&sums)[WGMMA_N / 2],
                             const int (&rows)[2], int first_column) {
    EACH(part, WGMMA_N / 32) {
      const int column = first_column + 32 * part + thread_index() % 4 * 8;
      EACH(r, 2) {
        Words<Element, 8> words;
        EACH(j, 4) {
          const int i = 16 * part + 4 * j + 2 * r;
          words.elements[j] = Element::pack(sums[i], sums[i + 1]);
        }
        transpose_in_quad(words.elements);
        if (rows[r] >= 0 && column < N)
          *reinterpret_cast<Words<Element, 8>*>(p.result + i64(rows[r]) * N + column) = words;
      }
    }
  }

  DEVICE static void consume(const Problem& p, const Tile& tile, int first_column, u32 first) {
    const int warp = warp_index(), top = warp / 4 * 64;
    if (top >= tile.count) {
      NO_UNROLL for (u32 n = first; n < first + K_TILES; ++n) {
        shared().ring.wait(n);
        shared().ring.release(n);
      }
      return;
    }
    const int line = 16 * warp + thread_index() % 32 / 4;
    const int rows[2] = {tile.row_at(p.order, line), tile.row_at(p.order, line + 8)};
    float sums[HALVES][WGMMA_N / 2] = {};
    fence_registers(sums);
    NO_UNROLL for (u32 n = first; n < first + K_TILES; ++n) {
      shared().ring.wait(n);
      fence_async_proxy();  // cp.async has written through the generic proxy.
      wgmma_fence();
      EACH(step, BLOCK_K / 16) {
        EACH(h, HALVES) {
          wgmma_ss<Element, 1>(sums[h], k_major_descriptor(shared().a[n % STAGES], top, step),
                               k_major_descriptor(shared().b[n % STAGES], h * WGMMA_N, step));
        }
      }
      wgmma_commit();
      wgmma_wait();
      shared().ring.release(n);
    }
    fence_registers(sums);
    EACH(h, HALVES) scatter(p, sums[h], rows, first_column + h * WGMMA_N);
  }

  DEVICE static void run(const Problem& p) {
    if (thread_index() == 0) {
      shared().ring.init_for_cp_async(4, 4 * CONSUMERS);
      fence_mbarrier_init();
    }
    block_barrier();
    await_previous_kernel();
    if (warp_index() >= 4 * CONSUMERS) {
      give_up_registers<32>();
      for_each_tile(p, [&](const Tile& tile, int column, u32 n) { produce(p, tile, column, n); });
      cp_async_wait_all();
    } else {
      take_registers<160>();
      for_each_tile(p, [&](const Tile& tile, int column, u32 n) { consume(p, tile, column, n); });
    }
  }
};

}  // namespace grouped_wgmma
