// result = a b + bias on sm_90a, at float32's accuracy and over its range, for a matrix `a` or the
// windows of an image.
//
// The tensor cores cut a float x to a TF32 number, and drop the rest, x'. So a b is their TF32
// product plus a b' + a' b, and that small correction needs only bfloat16. A word that holds (a,
// a') against one that holds (b', b) makes it a single product, with the very layout of the first.
//
// The kernel computes the transpose, with b in registers: b may then lie either way in memory.
// Persistent blocks walk tiles. One warp fetches, three derive the corrections of a, and each of
// two warpgroups multiplies for half of the tile's columns.
//
// Beyond what windows.cuh lists, the file that includes this one defines B_IS_COLUMN_MAJOR and
// IS_CONVOLUTION.

#include <hopper.cuh>
#include <windows.cuh>

constexpr int THREADS = 384, TILE = 128, STEP = 32, STAGES = 4;
constexpr int STEPS = (DEPTH + STEP - 1) / STEP * TAPS, TILES_ACROSS = (COLUMNS + TILE - 1) / TILE;
constexpr int MULTIPLYING_WARPS = 8, CORRECTING_WARPS = 3;

struct Shared {
  Swizzled<TILE, 1> a[STAGES], corrections[STAGES];
  Swizzled<B_IS_COLUMN_MAJOR ? TILE : STEP, B_IS_COLUMN_MAJOR ? 1 : TILE / 32> b[STAGES];
  Ring<STAGES> ring;
  Barrier corrected[STAGES];
};
extern __shared__ Shared shared_memory[];
#define SHARED shared_memory[0]

// Calls `visit(row, column)` with the corner of each tile of this block. Bands of rows are walked
// column by column, so that the tiles in progress share their operands in L2.
template <class Visit>
DEVICE void for_each_tile(int rows, const Visit& visit) {
  constexpr u32 BAND = 8;
  const u32 down = u32(rows + TILE - 1) / TILE;
  NO_UNROLL for (u32 t = blockIdx.x; t < down * TILES_ACROSS; t += gridDim.x) {
    const u32 first = t / (BAND * TILES_ACROSS) * BAND, height = op::min(down - first, BAND);
    const u32 i = t - first * TILES_ACROSS;
    visit(int(first + i % height) * TILE, int(i / height) * TILE);
  }
}

// Infinity has no rest, and must not meet a zero here: it stays infinite by the TF32 product alone.
template <bool REST_FIRST>
DEVICE u32 correction(u32 word) {
  const float x = bit_cast<float>(word), cut = x - bit_cast<float>(word & ~0x1fffU);
  const float rest = op::is_nan(cut) ? 0 : cut;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;"
      : "=r"(word)
      : "f"(REST_FIRST ? rest : x), "f"(REST_FIRST ? x : rest));
  return word;
}

DEVICE void fetch_operands(const TensorMap& a, const TensorMap& b, int rows,
                           const Windows& windows) {
  u32 n = 0;
  for_each_tile(rows, [&](int row, int column) {
    const Windows::Start start = IS_CONVOLUTION ? windows.start_of(row, 0) : Windows::Start{};
    NO_UNROLL for (int step = 0; step < STEPS; ++step, ++n) {
      const int k = step / TAPS * STEP, tap = step % TAPS;
      Barrier& full = SHARED.ring.full[n % STAGES];
      SHARED.ring.acquire(n);
      if constexpr (!IS_CONVOLUTION) {
        fetch<float>(SHARED.a[n % STAGES], full, a, k, row);
      } else if (elect()) {
        full.expect(sizeof(SHARED.a[0]));
        fetch_pixels(&SHARED.a[n % STAGES], full, a,
                     {start.channel + k, start.x, start.y, start.image}, Windows::x_of(tap),
                     Windows::y_of(tap));
      }
      fetch<float>(SHARED.b[n % STAGES], full, b, B_IS_COLUMN_MAJOR ? k : column,
                   B_IS_COLUMN_MAJOR ? column : k, tap);
      SHARED.ring.submit(n);
    }
  });
}

DEVICE void derive_corrections(int thread, int rows) {
  constexpr int CHUNKS = TILE * 8, STRIDE = 32 * CORRECTING_WARPS, BATCH = 4;
  u32 n = 0;
  for_each_tile(rows, [&](int, int) {
    NO_UNROLL for (int step = 0; step < STEPS; ++step, ++n) {
      const auto* from = reinterpret_cast<const uint4*>(&SHARED.a[n % STAGES]);
      auto* to = reinterpret_cast<uint4*>(&SHARED.corrections[n % STAGES]);
      SHARED.ring.wait(n);
      UNROLL for (int first = 0; first < CHUNKS; first += BATCH * STRIDE) {
        const auto at = [&](int i) { return first + i * STRIDE + thread % STRIDE; };
        uint4 x[BATCH];
        EACH(i, BATCH)
          if (at(i) < CHUNKS) x[i] = from[at(i)];
        EACH(i, BATCH) {
          if (at(i) >= CHUNKS) continue;
          to[at(i)] = {correction<false>(x[i].x), correction<false>(x[i].y),
                       correction<false>(x[i].z), correction<false>(x[i].w)};
        }
      }
      publish_stores();
      __syncwarp();
      SHARED.corrected[n % STAGES].arrive();
    }
  });
}

// A thread holds two of the tile's columns, and two of every eight rows.
struct Multiplier {
  const u32 warp, lane;
  u32 n = 0;

  // Any columns will do. These let a warp read b with no two lanes in one bank.
  DEVICE int own_column(int which) const {
    const u32 group = lane / 4;
    if (B_IS_COLUMN_MAJOR) return 16 * warp + 8 * which + group;
    return warp / 2 * 32 + warp % 2 * 8 + group / 2 % 2 * 16 + group / 4 * 4 + group % 2 * 2 +
           which;
  }

  DEVICE const u32* word_of_b(u32 panel, u32 row, u32 word) const {
    const uint4& chunk = SHARED.b[n % STAGES].panel[panel][row][word / 4 ^ row % 8];
    return reinterpret_cast<const u32*>(&chunk) + word % 4;
  }

  DEVICE void read_b(u32 (&b)[STEP / 2]) const {
    EACH(i, STEP / 4) {
      const u32 k = 4 * i + lane % 4, column = own_column(0);
      if constexpr (B_IS_COLUMN_MAJOR) {
        EACH(j, 2) b[2 * i + j] = *word_of_b(0, own_column(j), k);
      } else {
        // As one u64, ptxas 13.0 gives the wgmma its low half twice.
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                     : "=r"(b[2 * i]), "=r"(b[2 * i + 1])
                     : "r"(shared_address(word_of_b(column / 32, k, column % 32)))
                     : "memory");
      }
    }
  }

  // The tensor cores cut their sums too, which would add up over a long product. So each step
  // starts from zero, with its smallest terms.
  DEVICE void multiply_step(float (&part)[TILE / 2]) {
    u32 b[STEP / 2], corrections[STEP / 2];
    SHARED.ring.wait(n);
    read_b(b);
    EACH(i, STEP / 2) corrections[i] = correction<true>(b[i]);
    SHARED.corrected[n % STAGES].wait(n / STAGES & 1);
    pin(b), pin(corrections), pin(part);
    mma_fence();
    const auto of_a = [&](int i) { return columns_of(SHARED.corrections[n % STAGES], 0, i); };
    mma_from_registers<bfloat, 0, true>(part, corrections, of_a(0));
    UNROLL for (int i = 1; i < 4; ++i)
        mma_from_registers<bfloat, 1, true>(part, corrections + 4 * i, of_a(i));
    EACH(i, 4)
      mma_from_registers<float, 1, true>(part, b + 4 * i, columns_of(SHARED.a[n % STAGES], 0, i));
    mma_commit();
    mma_wait();
    pin(part);
    SHARED.ring.release(n++);
  }

  DEVICE void run(const float* bias, float* result, int rows) {
    float part[TILE / 2] = {};
    for_each_tile(rows, [&](int first_row, int first_column) {
      float sums[TILE / 2] = {};
      NO_UNROLL for (int step = 0; step < STEPS; ++step) {
        multiply_step(part);
        EACH(i, TILE / 2) sums[i] += part[i];
      }
      const int columns[2] = {first_column + own_column(0), first_column + own_column(1)};
      float terms[2];
      EACH(j, 2) terms[j] = load(bias, columns[j], bias && columns[j] < COLUMNS);
      EACH(i, TILE / 4) {
        const int row = first_row + i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        const float pair[2] = {sums[at] + terms[0], sums[at + 2] + terms[1]};
        if constexpr (!B_IS_COLUMN_MAJOR && COLUMNS % 2 == 0) {
          store(result, i64(row) * COLUMNS + columns[0], pair, row < rows && columns[0] < COLUMNS);
        } else {
          EACH(j, 2)
            store(result, i64(row) * COLUMNS + columns[j], pair[j],
                  row < rows && columns[j] < COLUMNS);
        }
      }
    });
  }
};

// `bias` may be null. There is at most one block to a tile.
DEVICE void multiply(const TensorMap& a, const TensorMap& b, const float* bias, float* result,
                     int rows, const Windows& windows) {
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    SHARED.ring.init(1, MULTIPLYING_WARPS);
    EACH(i, STAGES) SHARED.corrected[i].init(CORRECTING_WARPS);
  }
  publish_stores();
  __syncthreads();
  await_previous_kernel();
  if (warp >= MULTIPLYING_WARPS) {
    give_up_registers<56>();
    warp == MULTIPLYING_WARPS
        ? fetch_operands(a, b, rows, windows)
        : derive_corrections(threadIdx.x - 32 * (MULTIPLYING_WARPS + 1), rows);
  } else {
    take_registers<224>();
    Multiplier{u32(warp), threadIdx.x % 32}.run(bias, result, rows);
  }
}
