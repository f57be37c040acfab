// The statistics of GroupNorm and InstanceNorm, on images with their channels last (NHWC): the mean
// and the inverse deviation of each group of channels.
//
// In the first launch, a CTA reduces each channel over a part of an image's pixels, which it reads
// in whole cache lines: first in registers and, after a barrier, across its threads. In the second,
// a CTA reduces the totals of one group.
//
// The Config has:
//   Element, THREADS, EPSILON, CHANNELS, GROUPS
//   V, ACROSS     A CTA reads ACROSS vectors of V channels of each pixel.
//   ITEMS         The pixels that a thread loads at once.
#pragma once

#include <common/reduce.cuh>

namespace group_norm {

template <class C>
struct Kernel {
  static constexpr int THREADS = C::THREADS, CHANNELS = C::CHANNELS;
  static constexpr int V = C::V, ACROSS = C::ACROSS, ITEMS = C::ITEMS;
  static constexpr int DOWN = THREADS / ACROSS, SLICES = (CHANNELS / V + ACROSS - 1) / ACROSS;
  static_assert(CHANNELS % V == 0);

  struct Problem {
    const typename C::Element* image;
    float* statistics;
    void* totals;
    i64 images, pixels, parts;

    DEVICE Moments<float>* totals_of(i64 n, i64 part) const {
      return static_cast<Moments<float>*>(totals) + (n * parts + part) * CHANNELS;
    }
  };

  DEVICE static void reduce_pixels(const Problem& problem) {
    BLOCK_SHARED Moments<float> totals[DOWN][ACROSS * V];
    const u32 parts = problem.parts;
    const u32 strip = block_index() / SLICES;
    const u32 n = strip / parts;
    const u32 part = strip % parts;
    const int line = thread_index() / ACROSS;
    const int own = thread_index() % ACROSS * V;
    const int first = block_index() % SLICES * ACROSS * V;
    const auto* image = problem.image + n * problem.pixels * CHANNELS + first + own;
    await_previous_kernel();

    if (line < DOWN && first + own < CHANNELS) {
      RowTotals<Moments<float>, V> moments = {};
      for (i64 chunk = part; chunk * DOWN * ITEMS < problem.pixels; chunk += parts) {
        const ThreadTile<DOWN> tile{chunk * DOWN * ITEMS + line, problem.pixels};
        float pixels[ITEMS][V];
        EACH(k, ITEMS) load(pixels[k], image, tile.at(k) * CHANNELS, tile.has(k));
        moments.add(pixels, tile);
      }
      EACH(e, V) totals[line][own + e] = moments.of_row[e];
    }
    block_barrier();
    for (int i = thread_index(); i < ACROSS * V && first + i < CHANNELS; i += THREADS) {
      Moments<float> total = {};
      for (int other = 0; other < DOWN; ++other) total.merge(totals[other][i]);
      problem.totals_of(n, part)[first + i] = total;
    }
  }

  DEVICE static void reduce_groups(const Problem& problem) {
    constexpr int SIZE = CHANNELS / C::GROUPS;
    const auto block = ThreadGroup<THREADS, THREADS, 1>::in_block(block_index());
    const i64 n = block.row / C::GROUPS;
    const i64 first = block.row % C::GROUPS * SIZE;
    await_previous_kernel();

    Moments<float> total = {};
    for (int i = block.rank; i < problem.parts * SIZE; i += THREADS)
      total.merge(problem.totals_of(n, i / SIZE)[first + i % SIZE]);
    block.all_reduce(total);
    const Statistics<float> found = total.finish(problem.pixels * SIZE, C::EPSILON);
    for (int i = block.rank; i < SIZE; i += THREADS) {
      problem.statistics[n * CHANNELS + first + i] = found.mean;
      problem.statistics[(problem.images + n) * CHANNELS + first + i] = found.inverse_deviation;
    }
  }
};

}  // namespace group_norm
