// What is made of the offsets of packed sequences: see op::SegmentIds and op::TileList.
//
// The Config has Element, which is the result's type, THREADS and TILE_ROWS.
#pragma once

#include <common/reduce.cuh>

namespace segments {

template <class C>
struct Kernel {
  static constexpr int THREADS = C::THREADS;

  struct Problem {
    const i64* offsets;
    typename C::Element* result;
    i64 segments;
  };

  // A CTA takes one segment.
  DEVICE static void fill_ids(const Problem& p) {
    await_previous_kernel();
    const i64 end = p.offsets[block_index() + 1];
    for (i64 i = p.offsets[block_index()] + thread_index(); i < end; i += THREADS)
      p.result[i] = block_index();
  }

  DEVICE static int length_of(const Problem& p, i64 id) {
    return id < p.segments ? int(p.offsets[id + 1] - p.offsets[id]) : 0;
  }
  DEVICE static int tiles_in(int length) { return (length + C::TILE_ROWS - 1) / C::TILE_ROWS; }

  // A CTA is one warp, with a segment for each lane. It counts the tiles of all earlier segments
  // itself, which takes less time than a launch for a scan would.
  DEVICE static void list_tiles(const Problem& p) {
    const int id = block_index() * 32 + thread_index();
    await_previous_kernel();
    const int length = length_of(p, id);
    int earlier = 0;
    for (int other = id - 32; other >= 0; other -= 32) earlier += tiles_in(length_of(p, other));
    int before = 0, total = tiles_in(length);
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int other = shuffled(total, distance);
      if (thread_index() & distance) before += other;
      total += other;
      earlier += shuffled(earlier, distance);
    }
    auto* const list = reinterpret_cast<Vector<int, 4>*>(p.result);
    int tile = earlier + before;
    for (int row = 0; row < length; row += C::TILE_ROWS)
      list[1 + tile++] = {{id, row, int(p.offsets[id]), length}};
    if (id == p.segments - 1) list[0] = {{tile, 0, 0, 0}};
  }
};

}  // namespace segments
