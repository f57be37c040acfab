// Takes the state of the gated delta rule through the chunks of a sequence, on the tensor cores.
// delta_rule_chunks.cuh has the equations, and makes the matrices of each chunk.
//
// The columns of a state are independent, and each warp has 16 of them. It works on transposes, so
// that the state and all that is made of it are the left operand of each product, and stay in
// registers. The right operands are the same for all warps, and cp.async brings the next chunk's
// into shared memory meanwhile.
//
// The Config is that of delta_rule_chunks.cuh, and has THREADS.
#pragma once

#include <ops/delta_rule_chunks.cuh>

namespace delta_rule_scan {

using delta_rule_chunks::CHUNK, delta_rule_chunks::ChunkMatrices, delta_rule_chunks::multiply;

template <class C>
struct Kernel {
  using Problem = linear_attention::Problem<C>;
  static constexpr int THREADS = C::THREADS, COLUMNS = THREADS / 32 * 16;
  static constexpr int DEPTH = C::DEPTH, WIDTH = C::WIDTH;
  static constexpr int PITCH = DEPTH + delta_rule_chunks::ROW_PADDING;

  struct Stage {
    ChunkMatrices matrices;
    float queries[CHUNK][PITCH], keys[CHUNK][PITCH];
  };
  static_assert(2 * sizeof(Stage) == C::SHARED_BYTES && sizeof(ChunkMatrices) == C::MATRICES_BYTES);

  // A warp's 16 columns of a matrix with so many rows, as the accumulators of its transpose.
  template <int ROWS>
  using Strip = float[ROWS / 8][4];

  DEVICE static bool has_column(int column) { return WIDTH % COLUMNS == 0 || column < WIDTH; }

  // Calls `visit(element, row, column)` for what this thread holds of a strip.
  template <int TILES, class Visit>
  DEVICE static void for_each(float (&strip)[TILES][4], const Visit& visit) {
    constexpr int STRIPS = (WIDTH + COLUMNS - 1) / COLUMNS;
    const int lane = thread_index() % 32;
    const int column = block_index() % STRIPS * COLUMNS + thread_index() / 32 * 16 + lane / 4;
    EACH(tile, TILES) {
      EACH(e, 4) visit(strip[tile][e], 8 * tile + lane % 4 * 2 + e % 2, column + e / 2 * 8);
    }
  }

  // sums += matrix * x. The tiles of a triangular matrix that hold only zeros are skipped.
  template <bool IS_TRIANGULAR, int TILES, int LENGTH>
  DEVICE static void add_product(Strip<CHUNK>& sums, const float (&matrix)[CHUNK][LENGTH],
                                 const float (&x)[TILES][4]) {
    const int lane = thread_index() % 32;
    EACH(k, TILES) {
      EACH(n, CHUNK / 8) {
        if (IS_TRIANGULAR && k > n) continue;
        float pair[2];
        load(pair, matrix[8 * n + lane / 4], 8 * k + lane % 4 * 2, true);
        multiply<C>(sums[n], x[k], pair);
      }
    }
  }

  // state = kept * state + K^T x. The tensor cores truncate their sums, which would add up over a
  // long sequence, so the state is no accumulator of theirs.
  DEVICE static void add_along_keys(Strip<DEPTH>& state, float kept, const Stage& stage,
                                    const Strip<CHUNK>& x) {
    const int lane = thread_index() % 32;
    EACH(n, DEPTH / 8) {
      float added[4] = {};
      EACH(k, CHUNK / 8) {
        const int token = 8 * k + lane % 4 * 2, row = 8 * n + lane / 4;
        multiply<C>(added, x[k], {stage.keys[token][row], stage.keys[token + 1][row]});
      }
      EACH(e, 4) state[n][e] = kept * state[n][e] + added[e];
    }
  }

  // Zeros follow the `count` tokens.
  DEVICE static void fetch_rows(float (&to)[CHUNK][PITCH], const float* from, int heads,
                                int count) {
    // Unrolled, its offsets would stay in registers from chunk to chunk, and the state would spill.
    NO_UNROLL for (int i = 4 * thread_index(); i < CHUNK * DEPTH; i += 4 * THREADS) {
      const int token = i / DEPTH, at = i % DEPTH;
      const bool exists = token < count;
      cp_async(&to[token][at], from + (exists ? i64(token) * heads * DEPTH + at : 0), exists);
    }
  }

  DEVICE static void fetch(Stage& stage, const Problem& p, const ChunkMatrices& matrices, i64 first,
                           int count, int output) {
    fetch_rows(stage.queries, p.queries + p.head_of(first, output, C::QUERY_HEADS) * DEPTH,
               C::QUERY_HEADS, count);
    fetch_rows(stage.keys, p.keys + p.head_of(first, output, C::KEY_HEADS) * DEPTH, C::KEY_HEADS,
               count);
    for (int i = 16 * thread_index(); i < int(sizeof(matrices)); i += 16 * THREADS) {
      cp_async(reinterpret_cast<char*>(&stage.matrices) + i,
               reinterpret_cast<const char*>(&matrices) + i, true);
    }
  }

  DEVICE static void advance(Strip<DEPTH>& state, const Problem& p, const Stage& stage, i64 first,
                             int count, int output) {
    const ChunkMatrices& matrices = stage.matrices;
    // Offsets from the chunk's start have 32 bits, which spares registers.
    const auto* const first_values = p.values + p.head_of(first, output, C::HEADS) * WIDTH;
    Strip<CHUNK> values, recalled = {}, outputs = {}, added = {};
    for_each(values, [&](float& x, int token, int column) {
      x = load(first_values, token * C::HEADS * WIDTH + column,
               token < count && has_column(column));
    });
    if constexpr (C::CORRECTS) add_product<false>(recalled, stage.keys, state);
    add_product<false>(outputs, stage.queries, state);
    const auto decay = [&](float& x, int token, int) { x *= matrices.from_start[token]; };
    for_each(recalled, decay);
    for_each(outputs, decay);
    EACH(tile, CHUNK / 8) {
      EACH(e, 4) values[tile][e] -= recalled[tile][e];
    }
    add_product<true>(added, matrices.solve, values);
    add_product<true>(outputs, matrices.scores, added);
    for_each(outputs, [&](float x, int token, int column) {
      store(p.output_of(first, output), token * C::OUTPUT_HEADS * WIDTH + column, x,
            token < count && has_column(column));
    });
    for_each(added, [&](float& x, int token, int) { x *= matrices.to_end[token]; });
    add_along_keys(state, matrices.from_start[CHUNK - 1], stage, added);
  }

  DEVICE static void run(const Problem& p, const void* all_matrices) {
    constexpr int STRIPS = (WIDTH + COLUMNS - 1) / COLUMNS, OUTPUTS = C::OUTPUT_HEADS;
    auto* const stages = dynamic_shared<Stage>(0);
    const int output = block_index() / STRIPS % OUTPUTS;
    const i64 sequence = block_index() / STRIPS / OUTPUTS;
    await_previous_kernel();
    const i64 start = p.start_of(sequence), length = p.start_of(sequence + 1) - start;
    const auto* const matrices = static_cast<const ChunkMatrices*>(all_matrices) +
                                 delta_rule_chunks::first_chunk_of(p, sequence) * OUTPUTS + output;
    const auto count_of = [&](i64 chunk) { return op::min<i64>(CHUNK, length - chunk * CHUNK); };
    const auto fetch_chunk = [&](i64 chunk) {
      if (count_of(chunk) <= 0) return;
      fetch(stages[chunk % 2], p, matrices[chunk * OUTPUTS], start + chunk * CHUNK, count_of(chunk),
            output);
    };

    fetch_chunk(0);
    Strip<DEPTH> state;
    const float* const first_state = p.first_state(sequence, output);
    for_each(state, [&](float& x, int row, int column) {
      x = load(first_state, row * WIDTH + column, has_column(column));
    });
    for (i64 chunk = 0; count_of(chunk) > 0; ++chunk) {
      // Past this barrier, all warps are also done with the other stage.
      cp_async_wait_all();
      block_barrier();
      fetch_chunk(chunk + 1);
      advance(state, p, stages[chunk % 2], start + chunk * CHUNK, count_of(chunk), output);
    }
    for_each(state, [&](float x, int row, int column) {
      store(p.last_state(sequence, output), row * WIDTH + column, x,
            p.stores_state(output) && has_column(column));
    });
  }
};

}  // namespace delta_rule_scan
