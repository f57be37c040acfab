// A slab is 1,024 bytes of each of 16 columns of weights. Warps take turns along it. The weights
// are the first operand of the tensor cores, and a few rows the second.
//
// Beyond what packed_weights.cuh lists, the file that includes this one defines:
//   ROWS            Of a block.
//   WARPS           That multiply.
//   SLAB_SCALES     The words of a column's scales that are fetched with a slab.

#include <packed_weights.cuh>

constexpr u32 SLAB_WORDS = 256, SLAB_TERMS = SLAB_WORDS / 4 * TERMS,
              SLABS = (DEPTH + SLAB_TERMS - 1) / SLAB_TERMS;
constexpr int RUNS = SLAB_WORDS / 16 / WARPS;  // Of a lane, in each of its two columns.

// Copies start at multiples of 16 bytes.
DEVICE u32 first_scale(u32 slab) { return slab * SLAB_TERMS / BLOCK / 4 * 4; }

DEVICE u32 own_quad() { return thread_index() % 32 / 4; }

// A sum does not mind the order of its terms, so a lane multiplies whatever it has in line.
DEVICE u32 place_of(int run) {
  return (run * WARPS + thread_index() / 32) * 4 + thread_index() % 4;
}

struct alignas(128) Slab {
  u32 levels[2][8][SLAB_WORDS], scales[2][8][SLAB_SCALES];

  DEVICE Run own_run(u32 slab, int run, int half) const {
    const u32 start = SLAB_TERMS % (4 * BLOCK) == 0 ? 0 : slab * SLAB_TERMS % (4 * BLOCK);
    return {reinterpret_cast<const Bytes16*>(levels[half][own_quad()])[place_of(run)],
            load(scales[half][own_quad()], (start + place_of(run) * TERMS) / BLOCK, IS_PACKED)};
  }
};

// The terms of a row that one of the lane's runs is multiplied by.
struct Terms {
  Bytes16 eights[TERMS / 8] = {};

  DEVICE void read(const Bytes16* row, u32 slab, int run) {
    const u32 first = slab * (SLAB_TERMS / 8) + place_of(run) * (TERMS / 8);
    EACH(i, TERMS / 8)
      eights[i] = load(row + first, i, DEPTH % SLAB_TERMS == 0 || first + i < DEPTH / 8);
  }

  // Multiplies half j of eight i by as many weights of two columns.
  DEVICE void add_to(float (&sums)[4], const Bytes16& near, const Bytes16& far, int i,
                     int j) const {
    const u32 pairs[4] = {near.elements[2 * j], far.elements[2 * j], near.elements[2 * j + 1],
                          far.elements[2 * j + 1]};
    mma_sync<Element>(sums, pairs, eights[i].elements[2 * j], eights[i].elements[2 * j + 1]);
  }
};

// For any weights, which it first unpacks, and eight rows at a time.
struct Multiplier {
  static constexpr int STRIPS = (ROWS + 7) / 8;

  const Bytes16* a;
  i64 pitch;
  u32 rows;
  Terms x[RUNS][STRIPS] = {};
  float sums[2][STRIPS][4] = {};

  DEVICE void load_rows(u32 slab) {
    EACH(m, STRIPS) {
      const u32 row = 8 * m + own_quad();
      if (row < rows)
        EACH(run, RUNS) x[run][m].read(a + row * pitch, slab, run);
    }
  }

  DEVICE void add(const Slab& weights, u32 slab) {
    EACH(run, RUNS) {
      const Run near = weights.own_run(slab, run, 0), far = weights.own_run(slab, run, 1);
      EACH(i, TERMS / 8) {
        const Bytes16 low = near.eight(i), high = far.eight(i);
        EACH(j, 2)
          EACH(m, STRIPS) x[run][m].add_to(sums[j][m], low, high, i, j);
      }
    }
  }

  DEVICE void hand_over(float (&to)[ROWS][16]) {
    EACH(m, STRIPS)
      EACH(i, 4) {
        const u32 row = 8 * m + thread_index() % 4 * 2 + i % 2;
        if (row < ROWS) to[row][own_quad() + i / 2 * 8] = sums[0][m][i] + sums[1][m][i];
        sums[0][m][i] = sums[1][m][i] = 0;
      }
  }
};

// For 4 bits and up to two rows, where unpacking would take as long as reading.
//
// It multiplies the levels as they are, and the zero points, and scales the difference. For that
// the runs of a quad must be summed apart. The second operand has room: its column 2 t + r is row r
// where lane t has weights, and zero elsewhere. The sums of that column then fall to lane t too.
struct NibbleMultiplier {
  const Bytes16* a;
  i64 pitch;
  u32 rows;
  Terms x[RUNS] = {};
  float sums[4] = {};

  DEVICE void load_rows(u32 slab) {
    const u32 row = own_quad() - thread_index() % 4 * 2;
    if (row < rows)
      EACH(run, RUNS) x[run].read(a + row * pitch, slab, run);
  }

  DEVICE void add(const Slab& weights, u32 slab) {
    EACH(run, RUNS) {
      const Run near = weights.own_run(slab, run, 0), far = weights.own_run(slab, run, 1);
      float of_levels[4] = {}, of_zeros[4] = {};
      EACH(i, TERMS / 8)
        EACH(j, 2) {
          x[run].add_to(of_levels, near.raised_levels(i), far.raised_levels(i), i, j);
          x[run].add_to(of_zeros, near.raised_zeros(), far.raised_zeros(), i, j);
        }
      EACH(i, 4) sums[i] += (of_levels[i] - of_zeros[i]) * (i < 2 ? near : far).scale();
    }
  }

  // Lane t of a quad ends up with the quad's total of sum t.
  DEVICE void hand_over(float (&to)[ROWS][16]) {
    const u32 row = thread_index() % 2, half = thread_index() / 2 % 2;
    const auto trade = [](u32 keeps_second, float first, float second, int distance) {
      return (keeps_second ? second : first) + shuffled(keeps_second ? first : second, distance);
    };
    const float near = trade(row, sums[0], sums[1], 1), far = trade(row, sums[2], sums[3], 1);
    const float total = trade(half, near, far, 2);
    if (row < ROWS) to[row][own_quad() + 8 * half] = total;
    EACH(i, 4) sums[i] = 0;
  }
};
