// A product with few rows, which takes as long as its weights take to read.
//
// A tile is 16 columns, over the whole depth. One warp fetches slabs of them through a ring in
// shared memory, which fills while the kernels before this one run. WARPS multiply them, and a last
// one adds up their sums and finishes them.
//
// Beyond what slabs.cuh lists, the file that includes this one defines:
//   Result, HAS_BIAS, B_IS_READY
//   REACH           A tile is eight columns and the eight so much further on.
//   IS_STAGED       Whether the rows are put in shared memory first.
//   STAGES, SHARED_BYTES

#include <slabs.cuh>

constexpr int FETCHER = WARPS, THREADS = 32 * (WARPS + 2);
constexpr int ITEMS = (ROWS + 1) / 2, V = 1;
constexpr u32 TILES = (COLUMNS + 2 * REACH - 1) / (2 * REACH) * (REACH / 8);

struct Shared {
  Slab slabs[STAGES];
  Bytes16 rows[IS_STAGED ? ROWS * DEPTH / 8 : 1];
  float sums[2][WARPS][ROWS][16];
  Ring<STAGES> weights;
  Ring<2, true> summed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE u32 column_of(u32 tile, u32 own) {
  return tile / (REACH / 8) * 2 * REACH + tile % (REACH / 8) * 8 + own % 8 + own / 8 * REACH;
}

// What a block does: every `stride`th tile, on ROWS rows.
struct Share {
  u32 first_tile, stride, first_row, rows;

  DEVICE static Share of(u32 all_rows) {
    const u32 bands = IS_STAGED ? 1 : (all_rows + ROWS - 1) / ROWS;
    const u32 top = block_index() % bands * ROWS;
    return {block_index() / bands, block_count() / bands, top, op::min<u32>(all_rows - top, ROWS)};
  }
  DEVICE u32 tile(u32 m) const { return first_tile + m * stride; }
};

struct Weights {
  const TensorMap &levels, &scales;  // Matrices of words, with a row for each column.
  Ahead next;
};

// Memory would idle from a block's last slab until the next kernel starts. Ahead::fetch() gains
// less here.
DEVICE void fetch_lines(const Ahead& ahead) {
  constexpr u32 LINE = 128;
  const u32 first = (32 * block_index() + thread_index() % 32) * LINE;
  NO_UNROLL for (u32 at = first; at < ahead.bytes; at += 32 * block_count() * LINE)
      fetch_line_to_l2(ahead.start + at);
}

// The block's slabs [first, last).
DEVICE void fetch_slabs(Shared& shared, const Share& share, const Weights& b, u32 first, u32 last) {
  NO_UNROLL for (u32 n = first; n < last && share.tile(n / SLABS) < TILES; ++n) {
    Slab& to = shared.slabs[n % STAGES];
    auto& full = shared.weights.full[n % STAGES];
    shared.weights.acquire(n);
    if (elect()) {
      EACH(i, 2) {
        const u32 column = column_of(share.tile(n / SLABS), 8 * i);
        stream_in(to.levels[i], full, b.levels, n % SLABS * SLAB_WORDS, column);
        if (IS_PACKED) stream_in(to.scales[i], full, b.scales, first_scale(n % SLABS), column);
      }
    }
    shared.weights.submit(n);
    if (share.tile((n + 1) / SLABS) >= TILES) fetch_lines(b.next);
  }
}

DEVICE void multiply_tiles(Shared& shared, const Share& share, const Bytes16* a, i64 pitch) {
  Either<BITS == 4 && ROWS <= 2, NibbleMultiplier, Multiplier> multiplier{a, pitch, share.rows};
  NO_UNROLL for (u32 m = 0, n = 0; share.tile(m) < TILES; ++m) {
    NO_UNROLL for (u32 slab = 0; slab < SLABS; ++slab, ++n) {
      multiplier.load_rows(slab);
      shared.weights.wait(n);
      multiplier.add(shared.slabs[n % STAGES], slab);
      finish_reading(), shared.weights.release(n);
    }
    shared.summed.acquire(m);
    multiplier.hand_over(shared.sums[m % 2][thread_index() / 32]);
    shared.summed.submit(m);
  }
}

// What a lane of the last warp has of a tile: one column, in every second row.
struct Chunk {
  Shared& shared;
  const Share& share;
  u32 m, tile, own;
  float biases[2];  // Of its column, and of the one that is REACH away.

  DEVICE void await_sums() const { shared.summed.wait(m); }
  DEVICE static u32 own_row(int k) { return thread_index() % 32 / 16 + 2 * k; }
  DEVICE i64 row(int k) const { return share.first_row + own_row(k); }

  template <class T>
  DEVICE void read(T (&to)[V], int k, int distance) const {
    float sum = biases[distance != 0];
    if (own_row(k) < share.rows)
      EACH(warp, WARPS) sum += shared.sums[m % 2][warp][own_row(k)][distance == 0 ? own : own ^ 8];
    to[0] = op::cast<Result>(sum);
  }
};

// A chunk as a kernel sees it that has COUNT of the columns, from FIRST on.
template <u32 FIRST, u32 COUNT>
struct Columns : Chunk {
  DEVICE bool is_touched() const {
    return column_of(tile, 15) + 1 > FIRST && column_of(tile, 0) < FIRST + COUNT;
  }
  DEVICE i64 at(int) const { return u32(column_of(tile, own) - FIRST); }
  DEVICE bool has(int k) const { return own_row(k) < share.rows && at(k) < COUNT; }
};

// The epilogue makes its own loads first, and then awaits the sums.
template <class Epilogue>
DEVICE void finish_tiles(Shared& shared, const Share& share, const Result* bias,
                         const Epilogue& epilogue) {
  NO_UNROLL for (u32 m = 0; share.tile(m) < TILES; ++m) {
    Chunk chunk{shared, share, m, share.tile(m), thread_index() % 16, {}};
    EACH(i, HAS_BIAS ? 2 : 0) {
      const u32 column = column_of(chunk.tile, chunk.own ^ 8 * i);
      chunk.biases[i] = load(bias, column, column < COLUMNS);
    }
    epilogue(chunk);
    chunk.await_sums(), shared.summed.release(m);
  }
}

// The first operand as it is, for multiply() to stage.
struct Copy {
  const Element* a;
  i64 pitch;

  DEVICE void operator()(Element* to, u32 row) const {
    await_previous_kernel();
    constexpr int COUNT = (DEPTH / 8 + THREADS - 1) / THREADS;
    const Tile<THREADS> tile{thread_index(), DEPTH / 8};
    Bytes16 held[COUNT];
    EACH(k, COUNT)
      held[k] = load(reinterpret_cast<const Bytes16*>(a + row * pitch), tile.at(k), tile.has(k));
    EACH(k, COUNT)
      if (tile.has(k)) reinterpret_cast<Bytes16*>(to + row * DEPTH)[tile.at(k)] = held[k];
  }
};

// `stage` awaits the previous kernel, and writes a row of the first operand.
template <class Stage, class Epilogue>
DEVICE void multiply(const Element* a, i64 pitch, const Weights& b, const Result* bias, u32 rows,
                     const Stage& stage, const Epilogue& epilogue) {
  auto& shared = dynamic_shared<Shared>();
  const Share share = Share::of(rows);
  const u32 warp = thread_index() / 32;
  if (thread_index() == 0)
    shared.weights.init(1, WARPS), shared.summed.init(WARPS, 1), publish_barriers();
  block_barrier();
  if (!B_IS_READY) await_previous_kernel();
  if (warp == FETCHER) fetch_slabs(shared, share, b, 0, STAGES);
  if constexpr (IS_STAGED) {
    NO_UNROLL for (u32 row = 0; row < rows; ++row)
        stage(reinterpret_cast<Element*>(shared.rows), row);
    block_barrier();
  } else {
    await_previous_kernel();
  }
  if (warp == FETCHER) return fetch_slabs(shared, share, b, STAGES, ~0U);
  if (warp > FETCHER) return finish_tiles(shared, share, bias, epilogue);
  if constexpr (IS_STAGED) {
    multiply_tiles(shared, share, shared.rows, DEPTH / 8);
  } else {
    multiply_tiles(shared, share, reinterpret_cast<const Bytes16*>(a + share.first_row * pitch),
                   pitch / 8);
  }
}
