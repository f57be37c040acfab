// Sorts the rows of a grouped matmul by their groups, and divides each group's rows into tiles. A
// CTA takes one group, and counts the rows of all the groups before it for itself, so that one
// launch does it all. The order within a group is left to chance, as no result depends on it.
//
// There are at most rows / BLOCK_M + GROUPS tiles. The list is filled up to that length with empty
// ones, so the host need not know any count.
//
// The Config has THREADS, GROUPS, BLOCK_M, CHOICES and CHOICES_PITCH.
#pragma once

#include <common/reduce.cuh>
#include <gemm/grouped_weights.cuh>

namespace grouped_tiles {

// `count` rows of one group, from `first` on in their sorted order.
struct alignas(16) Tile {
  int group, first, count;

  // The row of the result that is in one line of the tile, or -1.
  DEVICE int row_at(const int* order, int line) const {
    return line < count ? order[first + line] : -1;
  }
};

template <class C>
struct Kernel {
  static constexpr int THREADS = C::THREADS, BLOCK_M = C::BLOCK_M;

  // What some groups have together.
  struct Total {
    int rows, tiles;

    DEVICE static Total of_group(int count) { return {count, (count + BLOCK_M - 1) / BLOCK_M}; }
    DEVICE void merge(const Total& other) {
      rows += other.rows;
      tiles += other.tiles;
    }
  };

  // Calls `visit(row, its group)` for this thread's rows, with several loads in flight.
  template <class Visit>
  DEVICE static void for_each_row(const i64* groups, i64 rows, const Visit& visit) {
    constexpr int LOADS = 8;
    for (i64 first = thread_index(); first < rows; first += LOADS * THREADS) {
      int found[LOADS];
      EACH(i, LOADS) {
        const i64 row = first + i * THREADS;
        found[i] = row < rows ? grouped::group_at<C>(groups, row) : C::GROUPS;
      }
      EACH(i, LOADS) visit(first + i * THREADS, found[i]);
    }
  }

  DEVICE static void run(const i64* groups, int* order, void* tiles, i64 rows) {
    BLOCK_SHARED int counts[C::GROUPS];
    const int group = block_index();
    for (int other = thread_index(); other <= group; other += THREADS) counts[other] = 0;
    block_barrier();
    await_previous_kernel();
    for_each_row(groups, rows, [&](i64, int found) {
      if (found < group) count_one(counts[found]);
    });
    block_barrier();
    Total earlier = {};
    for (int other = thread_index(); other < group; other += THREADS)
      earlier.merge(Total::of_group(counts[other]));
    ThreadGroup<THREADS, THREADS, 1>::in_block(0).all_reduce(earlier);
    for_each_row(groups, rows, [&](i64 row, int found) {
      if (found == group) order[earlier.rows + count_one(counts[group])] = int(row);
    });
    block_barrier();
    const Total own = Total::of_group(counts[group]);
    const int written =
        group < C::GROUPS - 1 ? own.tiles : int(rows / BLOCK_M) + C::GROUPS - earlier.tiles;
    for (int i = thread_index(); i < written; i += THREADS) {
      const int count = i < own.tiles ? op::min(own.rows - i * BLOCK_M, BLOCK_M) : 0;
      static_cast<Tile*>(tiles)[earlier.tiles + i] = {
          group, count > 0 ? earlier.rows + i * BLOCK_M : 0, count};
    }
  }
};

}  // namespace grouped_tiles
