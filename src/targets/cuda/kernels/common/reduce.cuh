// Reductions across the threads that share a row. They use no atomics and a fixed order, so the
// same inputs give the same bits.
#pragma once

#include <common/memory.cuh>

constexpr u32 ALL_LANES = ~0U;

// A butterfly shuffle: the value of the lane whose number is this one's XOR `distance`.
template <class T>
DEVICE T shuffled(const T& own, int distance, u32 lanes = ALL_LANES) {
  constexpr int WORDS = (sizeof(T) + 3) / 4;
  u32 words[WORDS] = {};
  memcpy(words, &own, sizeof(own));
  EACH(i, WORDS) words[i] = shuffle_xor(lanes, words[i], distance);
  T other;
  memcpy(&other, words, sizeof(other));
  return other;
}

// Which vectors of a row a thread holds. Neighbouring threads hold neighbouring vectors, so that
// their accesses coalesce.
template <int STRIDE, class Index = i64>
struct ThreadTile {
  Index first, end;
  DEVICE i64 at(int k) const { return Index(first + k * STRIDE); }
  DEVICE bool has(int k) const {
    // The widest groups take single elements, so comparing each in 64 bits would slow them.
    if (STRIDE < 512) return Index(at(k)) < end;
    return k * STRIDE < int(op::min<i64>(op::max<i64>(i64(end) - first, 0), 1 << 30));
  }
};

// Shared memory for totals of any type, so that a kernel with many types needs no more of it.
template <int BYTES>
DEVICE void* shared_scratch() {
  BLOCK_SHARED Vector<u64, (BYTES + 15) / 16 * 2> scratch;
  return &scratch;
}

// The SIZE threads that share a row, in a block of THREADS. Where neighbouring rows are neighbours
// in memory, the threads of INTERLEAVED groups take turns, so that their accesses coalesce.
template <int THREADS, int SIZE, int ITEMS, int INTERLEAVED = 1>
struct ThreadGroup {
  static constexpr int SPAN = SIZE * INTERLEAVED;
  static_assert(SPAN <= 32 || SPAN == THREADS, "groups span part of a warp, or a whole block");
  static constexpr int PER_BLOCK = THREADS / SIZE;
  static constexpr int CHUNK = SIZE * ITEMS;  // The vectors that the group holds at once.

  int rank;       // Of this thread in the group.
  i64 row, part;  // A row has several parts where several groups share it.
  bool is_spare = false;

  DEVICE static ThreadGroup in_block(u32 block, i64 part = 0) {
    const u32 own =
        (SPAN < THREADS ? thread_index() / SPAN * INTERLEAVED : 0) + thread_index() % INTERLEAVED;
    return {int(thread_index() / INTERLEAVED % SIZE), i64(block) * PER_BLOCK + own, part};
  }

  // Neighbouring blocks take the same part of different rows, and share its weights in L2.
  DEVICE static ThreadGroup on_part(i64 rows, bool backwards) {
    const u32 block = serpentine_block_index(backwards);
    const u32 blocks_per_part = (rows + PER_BLOCK - 1) / PER_BLOCK;
    return in_block(block % blocks_per_part, block / blocks_per_part);
  }

  // An interleaved group beyond the last row cannot return, as its neighbours wait for its
  // threads. It takes the last row, with no columns and no results.
  DEVICE ThreadGroup within(i64 rows) const {
    return {rank, op::min(row, rows - 1), part, row >= rows};
  }

  // Whether this thread stores what the row has only one of.
  DEVICE bool leads() const { return rank == 0 && part == 0 && !is_spare; }

  template <class Index = i64>
  DEVICE ThreadTile<SIZE, Index> tile(i64 chunk, i64 vectors) const {
    return {Index(chunk * CHUNK + rank), Index(is_spare ? 0 : vectors)};
  }

  // Gives every thread the group's total: by shuffles within a warp, then through shared memory.
  template <class Total>
  DEVICE void all_reduce(Total& total) const {
    constexpr int WIDTH = SPAN < 32 ? SPAN : 32;
    const u32 lanes = ALL_LANES >> (32 - WIDTH) << (thread_index() % 32 / WIDTH * WIDTH);
    UNROLL for (int distance = WIDTH / 2; distance >= INTERLEAVED; distance /= 2) {
      total.merge(shuffled(total, distance, lanes));
    }
    if constexpr (SPAN > 32) {
      using Totals = Total[INTERLEAVED];
      auto* of_warp = static_cast<Totals*>(shared_scratch<SPAN / 32 * sizeof(Totals)>());
      const u32 own = thread_index() % INTERLEAVED;
      if (thread_index() % 32 == own) of_warp[thread_index() / 32][own] = total;
      block_barrier();
      total = of_warp[0][own];
      EACH(warp, SPAN / 32 - 1) total.merge(of_warp[warp + 1][own]);
      block_barrier();
    }
  }

  // In a split reduction, the parts' totals pass from one launch to the next through memory.
  template <class Total>
  DEVICE void save(Total total, void* totals, i64 parts) const {
    all_reduce(total);
    if (rank == 0 && !is_spare) static_cast<Total*>(totals)[row * parts + part] = total;
  }

  template <class Total>
  DEVICE void restore(Total& total, const void* totals, i64 parts) const {
    for (i64 i = rank; i < parts; i += SIZE)
      total.merge(static_cast<const Total*>(totals)[row * parts + i]);
    all_reduce(total);
  }
};

// A running sum, product, minimum or maximum.
template <class T, T (*Combine)(T, T)>
struct Fold {
  T value;

  DEVICE void merge(const Fold& other) { value = Combine(value, other.value); }

  template <class X, int ITEMS, int V, int STRIDE>
  DEVICE void add(const X (&x)[ITEMS][V], const ThreadTile<STRIDE>& tile) {
    EACH(k, ITEMS) {
      T folded = x[k][0];
      EACH(e, V - 1) folded = Combine(folded, x[k][e + 1]);
      if (tile.has(k)) value = Combine(value, folded);
    }
  }
};

// The mean is kept as the sum of two numbers, because the rounding error of one alone can exceed
// the row's standard deviation.
template <class T>
struct Statistics {
  T mean, mean_error, inverse_deviation;
  DEVICE T normalise(T x) const { return (x - mean - mean_error) * inverse_deviation; }
};

// The mean and the variance in one pass, by the shifted-data algorithm (Chan, Golub and LeVeque,
// 1983). A sum of squares cancels when the mean is large. So a thread sums distances from one of
// its own elements, and only what is summed across threads needs double precision.
template <class T>
struct Moments {
  double sum, squares;

  DEVICE void merge(const Moments& other) {
    sum += other.sum;
    squares += other.squares;
  }

  template <int ITEMS, int V, int STRIDE>
  DEVICE void add(const T (&x)[ITEMS][V], const ThreadTile<STRIDE>& tile) {
    const T pivot = tile.has(0) ? x[0][0] : 0;
    T shifted_sum = 0, shifted_squares = 0;
    int count = 0;
    EACH(k, ITEMS) {
      if (!tile.has(k)) continue;
      count += V;
      EACH(e, V) {
        const T distance = x[k][e] - pivot;
        shifted_sum += distance;
        shifted_squares += distance * distance;
      }
    }
    const double tile_sum = double(pivot) * count + shifted_sum;
    sum += tile_sum;
    squares += (tile_sum + shifted_sum) * pivot + shifted_squares;
  }

  DEVICE Statistics<T> finish(i64 count, T epsilon) const {
    const double share = 1.0 / double(count);
    const double mean = sum * share;
    const T variance = op::max(T(squares * share - mean * mean), T(0));
    return {T(mean), T(mean - T(mean)), op::rsqrt(variance + epsilon)};
  }
};

// A total for each element of a vector that spans rows.
template <class Total, int V>
struct RowTotals {
  Total of_row[V];

  DEVICE void merge(const RowTotals& other) {
    EACH(e, V) of_row[e].merge(other.of_row[e]);
  }

  template <class X, int ITEMS, int STRIDE>
  DEVICE void add(const X (&x)[ITEMS][V], const ThreadTile<STRIDE>& tile) {
    EACH(e, V) {
      X row[ITEMS][1];
      EACH(k, ITEMS) row[k][0] = x[k][e];
      of_row[e].add(row, tile);
    }
  }
};

template <int V, class Total>
DEVICE RowTotals<Total, V> for_each_row(const Total& start) {
  RowTotals<Total, V> totals;
  EACH(e, V) totals.of_row[e] = start;
  return totals;
}
