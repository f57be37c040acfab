// A stable segmented sort. A CTA sorts runs of up to RUN keys in shared memory by a bitonic network
// (Batcher, 1968), with a barrier before each of its stages. Further launches merge pairs of runs.
// A key's position settles ties, so no two are equal. Short rows of a fixed length, such as a
// router's, are sorted by counting instead, with a single barrier.
//
// The Config has Element, its register type Number, THREADS, RUN, DESCENDING, and IS_WIDE for keys
// of several numbers. For counting, it has LENGTH and LANES too.
#pragma once

#include <common/reduce.cuh>

namespace sort {

struct alignas(16) Item {
  u64 rank;  // Of the first number of its key.
  u32 position;
};

template <class C>
struct Kernel {
  using Number = typename C::Number;
  static constexpr int THREADS = C::THREADS, RUN = C::RUN;
  static_assert((RUN & (RUN - 1)) == 0, "a bitonic network sorts a power of two");

  struct Problem {
    const typename C::Element* keys;
    i64* result;
    void* spare;  // Two copies of all the items.
    i64 rows, length, width, runs_per_block, round;
  };

  // An unsigned number that is in the same order.
  DEVICE static u64 rank_of(Number x) {
    constexpr u64 SIGN = u64(1) << 63;
    u64 rank = u64(i64(x)) ^ SIGN;
    if constexpr (is_real<Number>) {
      const u64 bits = x == 0 ? 0 : bit_cast<u64>(double(x));
      rank = op::is_nan(x) ? ~u64(0) : bits & SIGN ? ~bits : bits | SIGN;
    } else if constexpr (is_same<Number, u64>) {
      rank = x;
    }
    return C::DESCENDING ? ~rank : rank;
  }

  // Positions beyond the row pad it, and come last.
  DEVICE static bool precedes(const Problem& p, i64 row, const Item& a, const Item& b) {
    if (a.rank != b.rank) return a.rank < b.rank;
    for (i64 i = 1; C::IS_WIDE && i < p.width && a.position < p.length && b.position < p.length;
         ++i) {
      const auto rank = [&](const Item& item) {
        return rank_of(p.keys[(row * p.length + item.position) * p.width + i]);
      };
      if (rank(a) != rank(b)) return rank(a) < rank(b);
    }
    return a.position < b.position;
  }

  DEVICE static Item* copy_of_items(const Problem& p, i64 number) {
    return static_cast<Item*>(p.spare) + number % 2 * p.rows * p.length;
  }

  // A key's place is the number of those that precede it. LANES threads share that count.
  DEVICE static void sort_by_counting(const Problem& p) {
    constexpr u32 LENGTH = C::LENGTH, LANES = C::LANES, ROWS = THREADS / LANES / LENGTH;
    BLOCK_SHARED u64 ranks[THREADS / LANES + LENGTH + LANES];
    const u32 slot = thread_index() / LANES;
    const u32 position = slot % LENGTH;
    const i64 start = i64(block_index()) * ROWS * LENGTH + (slot - position);
    const bool exists = slot < ROWS * LENGTH && start < p.rows * LENGTH;
    const bool leads = thread_index() % LANES == 0;
    await_previous_kernel();
    const u64 own = rank_of(load(p.keys, start + position, exists));
    if (leads) ranks[slot] = own;
    block_barrier();
    u32 place = 0;
    EACH(i, int((LENGTH + LANES - 1) / LANES)) {
      const u32 other = i * LANES + thread_index() % LANES;
      const u64 rank = ranks[slot - position + other];
      place += other < LENGTH && (other < position ? rank <= own : rank < own);
    }
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
      place += shuffled(place, distance);
    }
    store(p.result, start + place, i64(position), exists && leads);
  }

  DEVICE static void bitonic_sort(const Problem& p) {
    BLOCK_SHARED Item items[RUN];
    u32 span = 1;
    while (span < p.length && span < RUN) span *= 2;
    const u32 slots = span * p.runs_per_block;
    const u32 runs_per_row = (p.length + RUN - 1) / RUN;
    const auto run_of = [&](u32 slot) { return block_index() * p.runs_per_block + slot / span; };
    const auto row_of = [&](u32 slot) { return run_of(slot) / runs_per_row; };
    const auto place_of = [&](u32 slot) {
      return row_of(slot) < p.rows ? u32(run_of(slot) % runs_per_row * RUN + slot % span) : ~0U;
    };
    await_previous_kernel();
    for (u32 slot = thread_index(); slot < slots; slot += THREADS) {
      const u32 place = place_of(slot);
      const bool has_key = place < p.length && p.width > 0;
      items[slot] = {
          has_key ? rank_of(p.keys[(row_of(slot) * p.length + place) * p.width]) : ~u64(0), place};
    }
    for (u32 size = 2; size <= span; size *= 2) {
      for (u32 distance = size / 2; distance > 0; distance /= 2) {
        block_barrier();
        for (u32 pair = thread_index(); pair < slots / 2; pair += THREADS) {
          // Each merge starts by mirroring, so that every comparison has the same direction.
          const u32 low = 2 * pair - (pair & (distance - 1));
          const u32 high = low ^ (2 * distance == size ? size - 1 : distance);
          const Item a = items[low];
          const Item b = items[high];
          if (precedes(p, C::IS_WIDE ? row_of(low) : 0, b, a)) {
            items[low] = b;
            items[high] = a;
          }
        }
      }
    }
    block_barrier();
    for (u32 slot = thread_index(); slot < slots; slot += THREADS) {
      if (place_of(slot) >= p.length) continue;
      const i64 at = row_of(slot) * p.length + place_of(slot);
      if (p.length <= RUN) {
        p.result[at] = items[slot].position;
      } else {
        copy_of_items(p, 0)[at] = items[slot];
      }
    }
  }

  // A thread moves one item on, by as many places as items of the other run precede it.
  DEVICE static void merge_runs(const Problem& p) {
    const i64 at = i64(block_index()) * THREADS + thread_index();
    const i64 row = at / p.length;
    const i64 place = at % p.length;
    await_previous_kernel();
    if (row >= p.rows) return;
    const i64 run = i64(RUN) << p.round;
    const i64 own = place & -run;
    const i64 other = own ^ run;
    const Item* items = copy_of_items(p, p.round) + row * p.length;
    const Item item = items[place];
    i64 low = other;
    for (i64 high = op::min(other + run, p.length); low < high;) {
      const i64 middle = (low + high) / 2;
      if (precedes(p, row, items[middle], item)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    const i64 target = row * p.length + op::min(own, other) + (place - own) + (low - other);
    if (2 * run >= p.length) {
      p.result[target] = item.position;
    } else {
      copy_of_items(p, p.round + 1)[target] = item;
    }
  }
};

}  // namespace sort
