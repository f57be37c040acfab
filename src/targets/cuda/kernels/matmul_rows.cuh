// A product with few rows, which takes as long as its weights take to read.
//
// A tile is 16 columns, over the whole depth. Its weights are the first operand of the tensor
// cores, and up to eight rows the second. Warps take turns along the depth, and each lane has a
// ring of its own in shared memory, so the weights stream on across tiles and need no barrier. The
// rings fill while the kernels before this one run. One more warp adds up the others' sums, and
// finishes them.
//
// Beyond what packed_weights.cuh lists, the file that includes this one defines:
//   Result, HAS_BIAS, B_IS_READY
//   REACH           A tile is eight columns and the eight so much further on.
//   ROWS            Of a block.
//   IS_STAGED       Whether those are put in shared memory first.
//   WARPS, STAGES   That multiply, and of their rings.
//   SHARED_BYTES

#include <packed_weights.cuh>

constexpr int LANES = 32 * WARPS, THREADS = LANES + 32;
constexpr int ITEMS = (ROWS + 1) / 2, V = 1, STRIPS = (ROWS + 7) / 8;
constexpr u32 STRIDE = 4 * TERMS * WARPS, STEPS = (DEPTH + STRIDE - 1) / STRIDE;
constexpr u32 TILES = (COLUMNS + 2 * REACH - 1) / (2 * REACH) * (REACH / 8);

struct Shared {
  Bytes16 weights[STAGES][2][LANES];
  Bytes16 rows[IS_STAGED ? ROWS * DEPTH / 8 : 1];
  float sums[2][WARPS][ROWS][16];
  u32 scales[IS_PACKED ? STAGES : 1][2][IS_PACKED ? LANES : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE u32 column_of(u32 tile, u32 own) {
  return tile / (REACH / 8) * 2 * REACH + tile % (REACH / 8) * 8 + own % 8 + own / 8 * REACH;
}

// A lane's first term. Those of a quad are neighbours.
DEVICE u32 first_term() { return (thread_index() / 32 * 4 + thread_index() % 4) * TERMS; }

// What a block does: every `stride`th tile, on ROWS rows.
struct Share {
  u32 first_tile, stride, first_row, rows;

  DEVICE static Share of(u32 all_rows) {
    const u32 bands = IS_STAGED ? 1 : (all_rows + ROWS - 1) / ROWS;
    const u32 top = block_index() % bands * ROWS;
    return {block_index() / bands, block_count() / bands, top, op::min<u32>(all_rows - top, ROWS)};
  }
};

// A lane's weights, in the order in which it needs them.
struct Fetcher {
  Shared& shared;
  const char* b;
  u32 tile, stride, step = 0;
  const char* columns[2] = {};

  DEVICE void fetch_into(u32 slot) {
    if (step == 0) {
      EACH(i, 2) {
        const u32 column = column_of(tile, thread_index() % 32 / 4 + 8 * i);
        columns[i] = b + i64(op::min<u32>(column, COLUMNS - 1)) * PITCH;
      }
    }
    const u32 wanted = first_term() + step * STRIDE;
    const bool exists = DEPTH % STRIDE == 0 || wanted < DEPTH;
    const u32 term = exists ? wanted : 0;
    if (tile < TILES) {
      EACH(i, 2) {
        stream_in(shared.weights[slot][i][thread_index()], levels_at(columns[i], term), exists);
        if constexpr (IS_PACKED)
          stream_in(shared.scales[slot][i][thread_index()], scale_at(columns[i], term), exists);
      }
    }
    end_copy_group();
    if (++step == STEPS) step = 0, tile += stride;
  }

  DEVICE void fill_ring() {
    if (thread_index() >= LANES) return;
    NO_UNROLL for (u32 slot = 0; slot < STAGES; ++slot) fetch_into(slot);
  }

  DEVICE Run run(u32 slot, int i) const {
    return {shared.weights[slot][i][thread_index()],
            IS_PACKED ? shared.scales[slot][i][thread_index()] : 0};
  }
};

// A sum does not mind the order of its terms, so a lane multiplies whatever it has in line.
DEVICE void multiply_tiles(Fetcher& fetcher, const Share& share, const Bytes16* a, i64 pitch) {
  const u32 lane = thread_index() % 32, warp = thread_index() / 32;
  Bytes16 x[STRIPS][TERMS / 8] = {};
  u32 slot = 0, turn = 0;
  NO_UNROLL for (u32 tile = share.first_tile; tile < TILES; tile += share.stride, turn ^= 1) {
    float sums[2][STRIPS][4] = {};
    NO_UNROLL for (u32 term = first_term(); term < STEPS * STRIDE; term += STRIDE) {
      EACH(m, STRIPS) {
        const u32 row = 8 * m + lane / 4;
        if (row >= share.rows) continue;
        EACH(i, TERMS / 8)
          x[m][i] =
              load(a, row * pitch + term / 8 + i, DEPTH % STRIDE == 0 || term + 8 * i < DEPTH);
      }
      await_copy_groups_but<STAGES - 1>();
      const Run near = fetcher.run(slot, 0), far = fetcher.run(slot, 1);
      EACH(i, TERMS / 8) {
        const Bytes16 low = near.eight(i), high = far.eight(i);
        EACH(j, 2) {
          const u32 weights[4] = {low.elements[2 * j], high.elements[2 * j],
                                  low.elements[2 * j + 1], high.elements[2 * j + 1]};
          EACH(m, STRIPS)
            mma_sync<Element>(sums[j][m], weights, x[m][i].elements[2 * j],
                              x[m][i].elements[2 * j + 1]);
        }
      }
      fetcher.fetch_into(slot);
      slot = slot + 1 == STAGES ? 0 : slot + 1;
    }
    EACH(m, STRIPS)
      EACH(i, 4) {
        const u32 row = 8 * m + lane % 4 * 2 + i % 2;
        if (row < ROWS)
          fetcher.shared.sums[turn][warp][row][lane / 4 + i / 2 * 8] =
              sums[0][m][i] + sums[1][m][i];
      }
    meet<THREADS>();
  }
}

// What a lane of the last warp has of a tile: one column, in every second row.
struct Chunk {
  const float (&sums)[WARPS][ROWS][16];
  const Share& share;
  u32 tile, own;
  float biases[2];  // Of its column, and of the one that is REACH away.
  bool& has_sums;

  DEVICE void await_sums() const {
    if (!has_sums) meet<THREADS>();
    has_sums = true;
  }
  DEVICE static u32 own_row(int k) { return thread_index() % 32 / 16 + 2 * k; }
  DEVICE i64 row(int k) const { return share.first_row + own_row(k); }

  template <class T>
  DEVICE void read(T (&to)[V], int k, int distance) const {
    float sum = biases[distance != 0];
    if (own_row(k) < share.rows)
      EACH(warp, WARPS) sum += sums[warp][own_row(k)][distance == 0 ? own : own ^ 8];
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
DEVICE void finish_tiles(const Shared& shared, const Share& share, const Result* bias,
                         const Epilogue& epilogue) {
  u32 turn = 0;
  NO_UNROLL for (u32 tile = share.first_tile; tile < TILES; tile += share.stride, turn ^= 1) {
    bool has_sums = false;
    Chunk chunk{shared.sums[turn], share, tile, thread_index() % 16, {}, has_sums};
    EACH(i, HAS_BIAS ? 2 : 0) {
      const u32 column = column_of(tile, chunk.own ^ 8 * i);
      chunk.biases[i] = load(bias, column, column < COLUMNS);
    }
    epilogue(chunk);
    chunk.await_sums();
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
DEVICE void multiply(const Element* a, i64 pitch, const char* b, const Result* bias, u32 rows,
                     const Stage& stage, const Epilogue& epilogue) {
  auto& shared = dynamic_shared<Shared>();
  const Share share = Share::of(rows);
  Fetcher fetcher{shared, b, share.first_tile, share.stride};
  if (!B_IS_READY) await_previous_kernel();
  fetcher.fill_ring();
  if constexpr (IS_STAGED) {
    NO_UNROLL for (u32 row = 0; row < rows; ++row)
        stage(reinterpret_cast<Element*>(shared.rows), row);
    block_barrier();
  } else {
    await_previous_kernel();
  }
  if (thread_index() >= LANES) return finish_tiles(shared, share, bias, epilogue);
  if constexpr (IS_STAGED) {
    multiply_tiles(fetcher, share, shared.rows, DEPTH / 8);
  } else {
    multiply_tiles(fetcher, share, reinterpret_cast<const Bytes16*>(a + share.first_row * pitch),
                   pitch / 8);
  }
}
