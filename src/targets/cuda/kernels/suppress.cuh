// Non-maximum suppression, a chunk of THREADS boxes to a launch. Every block works out which of the
// chunk's boxes are kept, and then strikes out those of its own SHARE of later boxes that they
// cover.

constexpr int CHUNK = THREADS, WORDS = CHUNK / 32;

struct Problem {
  const float* boxes;
  const i64* counts;
  const float* threshold;
  bool* is_kept;
  void* overlaps;  // For each box, a bit for each earlier one of its chunk that covers it.
  void* is_alive;  // For each box, whether it has survived the earlier chunks.
  i64 length, chunk;

  DEVICE i64 chunks() const { return (length + CHUNK - 1) / CHUNK; }
  DEVICE bool& alive(i64 group, i64 box) const {
    return static_cast<bool*>(is_alive)[group * length + box];
  }
  DEVICE u32& overlap(i64 group, i64 chunk_number, int word) const {
    return static_cast<u32*>(
        overlaps)[((group * chunks() + chunk_number) * WORDS + word) * CHUNK + thread_index()];
  }
};

struct alignas(16) Box {
  float top, left, bottom, right;

  DEVICE static Box at(const Problem& p, i64 group, i64 box) {
    return reinterpret_cast<const Box*>(p.boxes)[group * p.length + box];
  }
  DEVICE float area() const { return (bottom - top) * (right - left); }

  DEVICE bool covers(const Box& other, float threshold) const {
    const float height = -fmaxf(-bottom, -other.bottom) - fmaxf(top, other.top);
    const float width = -fmaxf(-right, -other.right) - fmaxf(left, other.left);
    return height > 0 && width > 0 &&
           height * width / (area() + other.area() - height * width) > threshold;
  }
};

DEVICE u32 or_of_lanes(u32 word, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) word |= shuffled(word, distance);
  return word;
}

DEVICE void find_overlaps(const Problem& p) {
  BLOCK_SHARED Box boxes[CHUNK];
  const i64 group = block_index() / p.chunks(), chunk = block_index() % p.chunks(),
            own = chunk * CHUNK + thread_index();
  await_previous_kernel();
  const bool counts = own < p.counts[group];
  if (own < p.length) p.alive(group, own) = counts, p.is_kept[group * p.length + own] = false;
  if (counts) boxes[thread_index()] = Box::at(p, group, own);
  block_barrier();
  if (!counts) return;
  const Box box = boxes[thread_index()];
  const float threshold = *p.threshold;
  NO_UNROLL for (u32 word = 0; word < WORDS; ++word) {
    u32 bits = 0;
    for (u32 bit = 0; bit < 32 && 32 * word + bit < thread_index(); ++bit)
      bits |= u32(boxes[32 * word + bit].covers(box, threshold)) << bit;
    p.overlap(group, chunk, word) = bits;
  }
}

// Whether a box is kept depends on earlier boxes alone. So if all decide again and again from the
// others' last answers, the first is right at once, and all are once none changes.
DEVICE bool settle(const Problem& p, i64 group, bool is_alive, u32 (&kept)[WORDS]) {
  BLOCK_SHARED u32 answers[2][WORDS];
  u32 overlaps[WORDS];
  EACH(word, WORDS) overlaps[word] = is_alive ? p.overlap(group, p.chunk, word) : 0, kept[word] = 0;
  bool is_kept = is_alive;
  for (u32 turn = 0, changes = 1; changes != 0; turn ^= 1) {
    const u32 of_warp = or_of_lanes(u32(is_kept) << thread_index() % 32, 32);
    if (thread_index() % 32 == 0) answers[turn][thread_index() / 32] = of_warp;
    block_barrier();
    u32 covering = changes = 0;
    EACH(word, WORDS) {
      changes |= kept[word] ^ answers[turn][word], kept[word] = answers[turn][word];
      covering |= kept[word] & overlaps[word];
    }
    is_kept = is_alive && covering == 0;
  }
  return is_kept;
}

DEVICE void settle_chunk(const Problem& p) {
  constexpr int LANES = THREADS / SHARE;
  BLOCK_SHARED Box winners[CHUNK];
  const i64 shares = (p.length + SHARE - 1) / SHARE, group = block_index() / shares;
  const i64 first = block_index() % shares * SHARE, start = p.chunk * CHUNK,
            own = start + thread_index();
  await_previous_kernel();
  const i64 count = p.counts[group];
  if (first >= count || (first != start && first < start + CHUNK)) return;

  u32 kept[WORDS];
  const bool is_kept = settle(p, group, own < count && p.alive(group, own), kept);
  if (first == start) return store(p.is_kept, group * p.length + own, is_kept, own < count);
  int before = 0, total = 0;
  EACH(word, WORDS) {
    const int earlier = int(thread_index()) - 32 * word;
    total += count_bits(kept[word]);
    before +=
        earlier <= 0 ? 0 : count_bits(earlier >= 32 ? kept[word] : kept[word] << (32 - earlier));
  }
  if (is_kept) winners[before] = Box::at(p, group, own);
  block_barrier();

  const i64 later = first + thread_index() / LANES;
  bool is_covered = false;
  if (later < count && p.alive(group, later)) {
    const Box box = Box::at(p, group, later);
    const float threshold = *p.threshold;
    for (int i = thread_index() % LANES; i < total; i += LANES)
      is_covered |= winners[i].covers(box, threshold);
  }
  if (or_of_lanes(is_covered, LANES) && thread_index() % LANES == 0) p.alive(group, later) = false;
}
