// Linear attention and the gated delta rule, with the state in registers for all tokens.
//
// The columns of a state are independent. LANES threads share one, and a CTA takes COLUMNS columns
// of one output head. It stages the operands of TOKENS tokens at a time in shared memory.
//
// The Config is that of a Problem, and has THREADS and LANES.
#pragma once

#include <common/reduce.cuh>
#include <ops/linear_attention_problem.cuh>

namespace linear_attention {

template <class C>
struct Kernel {
  using Number = typename C::Number;
  static constexpr int THREADS = C::THREADS, LANES = C::LANES, COLUMNS = THREADS / LANES;
  static constexpr int DEPTH = C::DEPTH, WIDTH = C::WIDTH, HEADS = C::HEADS;
  // A thread holds ITEMS vectors of V elements of its column. Zeros pad a key to PITCH elements.
  static constexpr int V = 4, ITEMS = (DEPTH + LANES * V - 1) / (LANES * V);
  static constexpr int PITCH = ITEMS * LANES * V, DECAY_PITCH = C::DECAYS == 1 ? 1 : PITCH;
  static constexpr int STAGED_BYTES = 36 << 10;
  static constexpr int TOKEN_BYTES = (2 * PITCH + DECAY_PITCH + COLUMNS + 1) * sizeof(Number);
  static constexpr int TOKENS = STAGED_BYTES / TOKEN_BYTES < 32 ? STAGED_BYTES / TOKEN_BYTES : 32;
  static_assert(TOKENS > 0);

  // Copies `size` elements of each of `count` tokens, which lie `stride` apart, and zeros after
  // them. Where ALIGNED to that many elements, it moves vectors.
  template <int ALIGNED, int LENGTH>
  DEVICE static void stage(Number (&to)[TOKENS][LENGTH], const Number* from, i64 stride, int size,
                           int count) {
    constexpr int W = ALIGNED % V == 0 && LENGTH % V == 0 ? V : 1, PER_TOKEN = LENGTH / W;
    constexpr int ROUNDS = (TOKENS * PER_TOKEN + THREADS - 1) / THREADS;
    Number held[ROUNDS][W];
    EACH(round, ROUNDS) {
      const int i = round * THREADS + thread_index(), at = i % PER_TOKEN * W;
      load(held[round], from, i / PER_TOKEN * stride + at, i / PER_TOKEN < count && at < size);
    }
    EACH(round, ROUNDS) {
      const int i = round * THREADS + thread_index();
      store(&to[0][0], i * W, held[round], i / PER_TOKEN < count);
    }
  }

  DEVICE static Number column_total(const Number (&parts)[V]) {
    Number total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
      total += shuffled(total, distance);
    }
    return total;
  }

  struct alignas(16) Staged {
    alignas(16) Number queries[TOKENS][PITCH];
    alignas(16) Number keys[TOKENS][PITCH];
    alignas(16) Number decay[TOKENS][DECAY_PITCH];
    alignas(16) Number values[TOKENS][COLUMNS];
    Number beta[TOKENS][1];
  };

  // The row of the state at which this thread's vector i starts.
  DEVICE static int row_of(int i) { return (i * LANES + thread_index() % LANES) * V; }

  // Takes the column through one token, and returns its output.
  DEVICE static Number advance(Number (&state)[ITEMS][V], const Staged& staged, int token) {
    Number key[ITEMS][V], recalled[V] = {}, output[V] = {};
    EACH(i, ITEMS) {
      load(key[i], staged.keys[token], row_of(i), true);
      Number decay[V];
      if constexpr (C::DECAYS == 1) {
        EACH(e, V) decay[e] = staged.decay[token][0];
      } else {
        load(decay, staged.decay[token], row_of(i), true);
      }
      EACH(e, V) {
        state[i][e] *= decay[e];
        recalled[e] += key[i][e] * state[i][e];
      }
    }
    Number change = staged.values[token][thread_index() / LANES];
    if constexpr (C::CORRECTS) change -= column_total(recalled);
    change *= staged.beta[token][0];
    EACH(i, ITEMS) {
      Number query[V];
      load(query, staged.queries[token], row_of(i), true);
      EACH(e, V) {
        state[i][e] += key[i][e] * change;
        output[e] += query[e] * state[i][e];
      }
    }
    return column_total(output);
  }

  DEVICE static void run(const Problem<C>& p) {
    constexpr int STRIPS = (WIDTH + COLUMNS - 1) / COLUMNS, OUTPUTS = C::OUTPUT_HEADS;
    BLOCK_SHARED Staged staged;
    const int first_column = block_index() % STRIPS * COLUMNS;
    const int column = first_column + thread_index() / LANES;
    const int output = block_index() / STRIPS % OUTPUTS;
    const i64 sequence = block_index() / STRIPS / OUTPUTS;
    const auto is_inside = [&](int row) { return row < DEPTH && column < WIDTH; };
    await_previous_kernel();
    const i64 start = p.start_of(sequence), end = p.start_of(sequence + 1);
    const Number* const first_state = p.first_state(sequence, output);
    Number state[ITEMS][V];
    EACH(i, ITEMS) {
      EACH(e, V) {
        const int row = row_of(i) + e;
        state[i][e] = load(first_state, i64(row) * WIDTH + column, is_inside(row));
      }
    }
    for (i64 first = start; first < end; first += TOKENS) {
      const int count = op::min<i64>(TOKENS, end - first);
      const auto head = [&](int heads) { return p.head_of(first, output, heads); };
      stage<DEPTH>(staged.queries, p.queries + head(C::QUERY_HEADS) * DEPTH,
                   i64(C::QUERY_HEADS) * DEPTH, DEPTH, count);
      stage<DEPTH>(staged.keys, p.keys + head(C::KEY_HEADS) * DEPTH, i64(C::KEY_HEADS) * DEPTH,
                   DEPTH, count);
      stage<C::DECAYS>(staged.decay, p.decay + head(HEADS) * C::DECAYS, i64(HEADS) * C::DECAYS,
                       C::DECAYS, count);
      stage<WIDTH>(staged.values, p.values + head(HEADS) * WIDTH + first_column, i64(HEADS) * WIDTH,
                   WIDTH - first_column, count);
      stage<1>(staged.beta, p.beta + head(HEADS), HEADS, 1, count);
      block_barrier();
      for (int token = 0; token < count; ++token) {
        store(p.output_of(first + token, output), column, advance(state, staged, token),
              thread_index() % LANES == 0 && column < WIDTH);
      }
      block_barrier();
    }
    if (!p.stores_state(output)) return;
    EACH(i, ITEMS) {
      EACH(e, V) {
        const int row = row_of(i) + e;
        store(p.last_state(sequence, output), i64(row) * WIDTH + column, state[i][e],
              is_inside(row));
      }
    }
  }
};

}  // namespace linear_attention
