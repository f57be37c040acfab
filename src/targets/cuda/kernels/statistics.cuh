// The mean and inverse deviation of groups of channels, in images that have their channels last.
//
// A block totals each channel over a part of an image's pixels, which it reads in whole lines.
// Then a block joins the totals of a group.
//
// The file that includes this one defines:
//   Element, THREADS, EPSILON
//   CHANNELS, GROUPS
//   V, ITEMS, ACROSS    A block reads ACROSS vectors of V channels, and a thread ITEMS pixels at
//   once.

constexpr int DOWN = THREADS / ACROSS, SLICES = (CHANNELS / V + ACROSS - 1) / ACROSS;

struct Problem {
  const Element* image;
  float* statistics;
  void* totals;
  i64 images, pixels, parts;

  DEVICE Moments<float>* totals_of(i64 n, i64 part) const {
    return static_cast<Moments<float>*>(totals) + (n * parts + part) * CHANNELS;
  }
};

DEVICE void total_channels(const Problem& problem) {
  BLOCK_SHARED Moments<float> totals[DOWN][ACROSS * V];
  const u32 parts = problem.parts, strip = block_index() / SLICES;
  const u32 n = strip / parts, part = strip % parts;
  const int line = thread_index() / ACROSS, own = thread_index() % ACROSS * V;
  const int first = block_index() % SLICES * ACROSS * V;
  const Element* image = problem.image + n * problem.pixels * CHANNELS + first + own;
  await_previous_kernel();

  if (line < DOWN && first + own < CHANNELS) {
    Moments<float> moments[V] = {};
    for (i64 chunk = part; chunk * DOWN * ITEMS < problem.pixels; chunk += parts) {
      const Tile<DOWN> tile{chunk * DOWN * ITEMS + line, problem.pixels};
      float pixels[ITEMS][V];
      EACH(k, ITEMS) load(pixels[k], image, tile.at(k) * CHANNELS, tile.has(k));
      EACH(e, V) {
        float channel[ITEMS][1];
        EACH(k, ITEMS) channel[k][0] = pixels[k][e];
        moments[e].add(channel, tile);
      }
    }
    EACH(e, V) totals[line][own + e] = moments[e];
  }
  block_barrier();
  for (int i = thread_index(); i < ACROSS * V && first + i < CHANNELS; i += THREADS) {
    Moments<float> total = {};
    for (int other = 0; other < DOWN; ++other) total.merge(totals[other][i]);
    problem.totals_of(n, part)[first + i] = total;
  }
}

DEVICE void join_channels(const Problem& problem) {
  constexpr int SIZE = CHANNELS / GROUPS;
  const auto team = Team<THREADS, THREADS, 1>::in_block(block_index());
  const i64 n = team.row / GROUPS, first = team.row % GROUPS * SIZE;
  await_previous_kernel();

  Moments<float> total = {};
  for (int i = team.lane; i < problem.parts * SIZE; i += THREADS)
    total.merge(problem.totals_of(n, i / SIZE)[first + i % SIZE]);
  team.combine(total);
  const Statistics<float> found = total.finish(problem.pixels * SIZE, EPSILON);
  for (int i = team.lane; i < SIZE; i += THREADS) {
    problem.statistics[n * CHANNELS + first + i] = found.mean;
    problem.statistics[(problem.images + n) * CHANNELS + first + i] = found.inverse_deviation;
  }
}
