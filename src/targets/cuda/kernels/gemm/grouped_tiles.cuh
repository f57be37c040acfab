// Sorts the rows of a grouped matmul by their groups, and divides each group's rows into tiles. A
// CTA takes one group, and counts the rows of all the groups before it for itself, so that one
// launch does it all without atomics.
//
// A group whose rows start at `first` has its tiles from slot first / BLOCK_M + group on. So there
// are rows / BLOCK_M + GROUPS slots, some of them empty, and the host need not know any count.
//
// The Config has THREADS, GROUPS, BLOCK_M, CHOICES and CHOICES_PITCH.
#pragma once

#include <common/reduce.cuh>
#include <gemm/grouped_weights.cuh>

namespace grouped_tiles {

// `count` rows of one group, from `first` on in their sorted order. It may be zero or less.
struct alignas(16) Tile {
  int group, first, count;
};

template <class C>
struct Kernel {
  static constexpr int THREADS = C::THREADS, WARPS = THREADS / 32, BLOCK_M = C::BLOCK_M;

  // Of the rows that some threads have looked at.
  struct Counts {
    int earlier, own;  // In earlier groups, and in this one.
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
    BLOCK_SHARED Counts of_warp[WARPS];
    const int group = block_index(), warp = thread_index() / 32;
    await_previous_kernel();
    Counts counts = {};
    for_each_row(groups, rows, [&](i64, int found) {
      counts.earlier += found < group;
      counts.own += found == group;
    });
    // An exclusive scan of the group's rows over the threads.
    int before = 0;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const Counts other = shuffled(counts, distance);
      if (thread_index() & distance) before += other.own;
      counts = {counts.earlier + other.earlier, counts.own + other.own};
    }
    if (thread_index() % 32 == 0) of_warp[warp] = counts;
    block_barrier();
    int first = 0, count = 0;
    EACH(other, WARPS) {
      first += of_warp[other].earlier;
      count += of_warp[other].own;
      if (other < warp) before += of_warp[other].own;
    }
    for_each_row(groups, rows, [&](i64 row, int found) {
      if (found == group) order[first + before++] = int(row);
    });
    const int slot = first / BLOCK_M, slots = (first + count) / BLOCK_M - slot + 1;
    for (int i = thread_index(); i < slots; i += THREADS) {
      static_cast<Tile*>(tiles)[slot + group + i] = {group, first + i * BLOCK_M,
                                                     op::min(count - i * BLOCK_M, BLOCK_M)};
    }
  }
};

}  // namespace grouped_tiles
