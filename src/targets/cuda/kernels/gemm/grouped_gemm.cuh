// A grouped GEMM, on the tiles of gemm/grouped_tiles.cuh. It gathers its rows as it loads them, and
// scatters them as it stores, so the activations are never sorted in memory.
//
// A CTA has 2 by 2 warps, and takes up to 128 rows and 128 columns. Operands pass through STAGES
// stages of shared memory by cp.async, in swizzled lines of 128 bytes. Quantised weights go there
// through registers instead, and are dequantised on the way. 16-bit floats are multiplied by
// mma.sync, and float32 by FMAs into the same accumulators.
//
// The Config has what gemm/grouped_weights.cuh lists, and STAGES. N is a multiple of 8, and a row
// of K is a whole number of 16-byte chunks.
#pragma once

#include <arch/mma_sync.cuh>
#include <gemm/grouped_tiles.cuh>

namespace grouped_gemm {

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Tile = grouped_tiles::Tile;
  static constexpr int THREADS = 128, BLOCK_M = 128, BLOCK_N = 128, STAGES = C::STAGES;
  static constexpr int N = C::N, K = C::K;
  static constexpr int CHUNK = 16 / sizeof(Element), CHUNKS = 8, BLOCK_K = CHUNKS * CHUNK;
  static constexpr int STEPS = (K + BLOCK_K - 1) / BLOCK_K;
  // The lines that the CTA copies at once.
  static constexpr int PASS = THREADS / CHUNKS;

  struct Problem {
    const grouped::Weight<C>* weights;
    const Element* input;
    const int* order;
    const void* tiles;
    Element* result;
    i64 experts_per_row;  // The rows of the result for each row of the input.
  };

  struct Stage {
    Element a[BLOCK_M * BLOCK_K], b[BLOCK_N * BLOCK_K];
  };

  // Where a chunk of a line lies. Eight lines have any one chunk in eight different banks.
  DEVICE static int place(int line, int chunk) {
    return line * BLOCK_K + (chunk ^ line % CHUNKS) * CHUNK;
  }

  // An accumulator tile of mma.sync gives a thread 2 of its 8 columns. The lines of B are shuffled
  // within each 32, so that over four such tiles a thread has 8 neighbouring columns to store.
  DEVICE static int column_at(int line) {
    return line / 32 * 32 + line % 8 / 2 * 8 + line % 32 / 8 * 2 + line % 2;
  }

  // The weights of one step, on their way to shared memory.
  struct FloatWeights {
    DEVICE void start(Stage& to, const Element* weights, int group, int first, int step) {
      const int chunk = thread_index() % CHUNKS, term = step * BLOCK_K + chunk * CHUNK;
      EACH(i, BLOCK_N / PASS) {
        const int line = i * PASS + thread_index() / CHUNKS, column = first + column_at(line);
        const bool exists = column < N && term < K;
        cp_async(to.b + place(line, chunk),
                 weights + (exists ? (i64(group) * N + column) * K + term : 0), exists);
      }
    }
    DEVICE void finish(Stage&) const {}
  };

  // A thread takes a line.
  template <class Run>
  struct QuantisedWeights {
    static constexpr int RUNS = BLOCK_K / Run::TERMS;
    Run runs[RUNS];

    DEVICE void start(Stage&, const u32* weights, int group, int first, int step) {
      const int column = first + column_at(thread_index());
      EACH(i, RUNS) {
        const int run = step * RUNS + i;
        runs[i].fetch(weights, group, run, column, column < N && run < Run::COUNT);
      }
    }
    DEVICE void finish(Stage& to) const {
      EACH(chunk, CHUNKS) {
        float values[CHUNK];
        EACH(e, CHUNK) {
          const Run& run = runs[(chunk * CHUNK + e) / Run::TERMS];
          values[e] = run.centred((chunk * CHUNK + e) % Run::TERMS, 0) * run.scale(0);
        }
        store(to.b, place(thread_index(), chunk), values, true);
      }
    }
  };

  // The two rows of warps take tiles of 16 lines in turn, so that both have work in a short tile.
  DEVICE static int first_line_of_a(int i) { return (2 * i + thread_index() / 64) * 16; }
  DEVICE static int first_line_of_b() { return thread_index() / 32 % 2 * 64; }

  template <int LIVE>
  DEVICE static void multiply(float (&sums)[LIVE][8][4], const Stage& stage) {
    const int lane = thread_index() % 32;
    if constexpr (is_narrow<Element>) {
      EACH(k, CHUNKS / 2) {
        u32 a[LIVE][4];
        EACH(i, LIVE) {
          ldmatrix(a[i], stage.a + place(first_line_of_a(i) + lane % 16, 2 * k + lane / 16));
        }
        EACH(j, 4) {
          u32 b[4];
          const int line = first_line_of_b() + 16 * j + lane / 16 * 8 + lane % 8;
          ldmatrix(b, stage.b + place(line, 2 * k + lane / 8 % 2));
          EACH(i, LIVE) {
            mma_sync<Element>(sums[i][2 * j], a[i], b[0], b[1]);
            mma_sync<Element>(sums[i][2 * j + 1], a[i], b[2], b[3]);
          }
        }
      }
    } else {
      NO_UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        float a[2 * LIVE][CHUNK];
        EACH(i, 2 * LIVE) {
          load(a[i], stage.a, place(first_line_of_a(i / 2) + i % 2 * 8 + lane / 4, chunk), true);
        }
        EACH(j, 16) {
          float b[CHUNK];
          load(b, stage.b, place(first_line_of_b() + j / 2 * 8 + lane % 4 * 2 + j % 2, chunk),
               true);
          EACH(i, 2 * LIVE) {
            EACH(e, CHUNK) sums[i / 2][j / 2][i % 2 * 2 + j % 2] += a[i][e] * b[e];
          }
        }
      }
    }
  }

  // For a tile of up to 32 LIVE rows.
  template <int LIVE, class Weights>
  DEVICE static void run_tile(const Problem& p, const Tile& tile, int first_column) {
    constexpr int PASSES = 32 * LIVE / PASS;
    auto* const stages = dynamic_shared<Stage>(0);
    int sources[PASSES];
    EACH(i, PASSES) {
      const int row = tile.row_at(p.order, i * PASS + thread_index() / CHUNKS);
      sources[i] = row < 0 ? row : row / int(p.experts_per_row);
    }
    Weights weights;
    const auto start = [&](int step) {
      Stage& to = stages[step % STAGES];
      const int chunk = thread_index() % CHUNKS, term = step * BLOCK_K + chunk * CHUNK;
      EACH(i, PASSES) {
        const bool exists = sources[i] >= 0 && term < K;
        cp_async(to.a + place(i * PASS + thread_index() / CHUNKS, chunk),
                 p.input + (exists ? i64(sources[i]) * K + term : 0), exists);
      }
      weights.start(to, p.weights, tile.group, first_column, step);
    };
    // Each step commits a group of copies, even an empty one, so that a wait can count them.
    EACH(step, STAGES - 1) {
      if (step < STEPS) {
        start(step);
        weights.finish(stages[step]);
      }
      cp_async_commit();
    }
    float sums[LIVE][8][4] = {};
    NO_UNROLL for (int step = 0; step < STEPS; ++step) {
      cp_async_wait<STAGES - 2>();
      // After this barrier, no warp reads the stage of the step before, which is filled next.
      block_barrier();
      const int ahead = step + STAGES - 1;
      if (ahead < STEPS) start(ahead);
      cp_async_commit();
      multiply(sums, stages[step % STAGES]);
      if (ahead < STEPS) weights.finish(stages[ahead % STAGES]);
    }

    const int lane = thread_index() % 32;
    EACH(i, 2 * LIVE) {
      const int row = tile.row_at(p.order, first_line_of_a(i / 2) + i % 2 * 8 + lane / 4);
      EACH(part, 2) {
        const int column = first_column + first_line_of_b() + 32 * part + lane % 4 * 8;
        float values[8];
        EACH(e, 8) values[e] = sums[i / 2][4 * part + e / 2][i % 2 * 2 + e % 2];
        store(p.result, i64(row) * N + column, values, row >= 0 && column < N);
      }
    }
  }

  template <class Weights>
  DEVICE static void run_with(const Problem& p) {
    constexpr int TILES_N = (N + BLOCK_N - 1) / BLOCK_N;
    const int first_column = block_index() % TILES_N * BLOCK_N;
    await_previous_kernel();
    const Tile tile = static_cast<const Tile*>(p.tiles)[block_index() / TILES_N];
    if (tile.count > 96) {
      run_tile<4, Weights>(p, tile, first_column);
    } else if (tile.count > 64) {
      run_tile<3, Weights>(p, tile, first_column);
    } else if (tile.count > 32) {
      run_tile<2, Weights>(p, tile, first_column);
    } else if (tile.count > 0) {
      run_tile<1, Weights>(p, tile, first_column);
    }
  }

  DEVICE static void run(const Problem& p) {
    if constexpr (C::BITS == 0) {
      run_with<FloatWeights>(p);
    } else {
      run_with<QuantisedWeights<grouped::QuantisedRun<C, 1>>>(p);
    }
  }
};

}  // namespace grouped_gemm
