// How the operands of mma_gemm.cuh get from global memory to shared memory, and on to registers.
#pragma once

#include <arch/mma_sync.cuh>
#include <gemm/mma_traits.cuh>

namespace mma_gemm {

using Chunk = Vector<u32, 4>;

// 16 bytes of an operand. Those that do not exist are read as zeros.
struct Source {
  const void* at;
  bool exists;
};

// One K tile of A or of B in shared memory, as lines of 16-byte chunks. A line lies as in global
// memory: along K, or else along M or N. An XOR swizzle of each line's chunks spreads the eight
// lines that ldmatrix reads at once over all the banks.
template <class C, bool IS_A>
struct OperandTile {
  static constexpr bool IS_K_MAJOR = IS_A ? C::A_IS_K_MAJOR : C::B_IS_K_MAJOR;
  static constexpr int ACROSS = IS_A ? C::BLOCK_M : C::BLOCK_N;
  static constexpr int LINES = IS_K_MAJOR ? ACROSS : C::BLOCK_K;
  static constexpr u32 CHUNKS = (IS_K_MAJOR ? C::BLOCK_K : ACROSS) / C::CHUNK;  // Of a line.
  static_assert(IS_K_MAJOR || is_narrow<typename C::Element>, "ldmatrix transposes only 16 bits");

  // A thread copies the same chunk of ITEMS lines, which lie a pass apart.
  static constexpr int PASS = C::THREADS / CHUNKS, ITEMS = LINES / PASS;
  static_assert(LINES % PASS == 0 && PASS % 8 == 0, "a thread's lines are all swizzled alike");
  DEVICE static u32 own_line() { return thread_index() / CHUNKS; }
  DEVICE static u32 own_chunk() { return thread_index() % CHUNKS; }

  DEVICE static u32 offset_of(u32 line, u32 chunk) {
    return 16 * (line * CHUNKS + (chunk ^ (CHUNKS >= 8 ? line % 8 : line / 2 % 4)));
  }
  // `stage` is where the stage starts in shared memory.
  DEVICE static Chunk* at(u32 stage, u32 offset, int further_lines) {
    constexpr int START = IS_A ? C::LAYOUT.a : C::LAYOUT.b;
    return dynamic_shared<Chunk>(stage + offset) + (START / 16 + further_lines * CHUNKS);
  }
  DEVICE static Chunk* own_item(u32 stage, int item) {
    return at(stage, offset_of(own_line(), own_chunk()), item * PASS);
  }

  // The line that this lane names to ldmatrix, for the first fragment of a warp whose rows or
  // columns start at `first`. Mma.sync wants A's 8 x 8 matrices with K outermost, and B's with N.
  DEVICE static u32 lane_offset(u32 first) {
    const u32 lane = thread_index() % 32;
    const u32 across = first + (IS_A ? lane / 8 % 2 : lane / 16) * 8;
    const u32 half_of_k = IS_A ? lane / 16 : lane / 8 % 2;
    return IS_K_MAJOR ? offset_of(across + lane % 8, half_of_k)
                      : offset_of(8 * half_of_k + lane % 8, across / 8);
  }

  // Reads 32 bytes of K, of the warp's rows or columns from 16 * number on.
  DEVICE static void read(u32 (&to)[4], u32 stage, u32 lane_offset, int number, int step) {
    if constexpr (IS_K_MAJOR) {
      ldmatrix(to, at(stage, lane_offset ^ 32 * step, 16 * number));
    } else {
      ldmatrix_transposed(to, at(stage, lane_offset ^ 32 * number, 16 * step));
    }
  }
};

// A batch of matrices in global memory. Strides count elements.
template <class C>
struct Matrices {
  const typename C::Element* start;
  i64 pitch, batch_stride;
};

// Where a thread finds its chunks of a matrix.
template <class C, bool IS_A>
struct MatrixReader {
  using Tile = OperandTile<C, IS_A>;
  static constexpr bool HAS_WHOLE_TILES =
      !IS_A && !C::HAS_RAGGED_GROUPS && C::PART_N % C::PART_BLOCK_N == 0;

  const typename C::Element* own;  // In the K tile that is copied next.
  i64 pitch;
  int left;  // The rows of A or the columns of B, from this thread's first on.

  // How far one of a tile's rows or columns lies from its first. B's parts are side by side.
  DEVICE static int distance_to(u32 own) {
    return IS_A ? own : own % C::PART_BLOCK_N + own / C::PART_BLOCK_N * C::PART_N;
  }

  DEVICE MatrixReader(const Matrices<C>& from, int batch, int first, int count)
      : pitch(from.pitch) {
    const u32 line = Tile::own_line();
    const u32 in_line = Tile::own_chunk() * C::CHUNK;
    const int across = first + distance_to(Tile::IS_K_MAJOR ? line : in_line);
    own = from.start + batch * from.batch_stride +
          (Tile::IS_K_MAJOR ? across * pitch + in_line : line * pitch + across);
    left = count - across;
  }

  DEVICE Source source(u32 k_tile, int item) const {
    const u32 k = k_tile * C::BLOCK_K;
    if constexpr (Tile::IS_K_MAJOR) {
      const int distance = distance_to(item * Tile::PASS);
      return {own + distance * pitch, (HAS_WHOLE_TILES || distance < left) &&
                                          C::is_within_k(k + Tile::own_chunk() * C::CHUNK)};
    } else {
      const int line = item * Tile::PASS;
      return {own + line * pitch,
              (HAS_WHOLE_TILES || left > 0) && C::is_within_k(k + line + Tile::own_line())};
    }
  }

  DEVICE void advance() { own += C::BLOCK_K * (Tile::IS_K_MAJOR ? 1 : pitch); }
};

// A thread's copies of one operand. Before sm_80 they wait in registers until land() is called.
template <class Tile, class Reader, bool HAS_CP_ASYNC>
struct Copier {
  Reader reader;
  Chunk held[Tile::ITEMS] = {};

  template <int SHARES>
  DEVICE void start(u32 k_tile, u32 stage, int share) {
    EACH(item, Tile::ITEMS) {
      if (item * SHARES / Tile::ITEMS != share) continue;
      const Source from = reader.source(k_tile, item);
      if constexpr (HAS_CP_ASYNC) {
        cp_async_whole_lines(Tile::own_item(stage, item), from.at, from.exists);
      } else {
        held[item] = load(static_cast<const Chunk*>(from.at), 0, from.exists);
      }
    }
  }

  DEVICE void land(u32 stage) const {
    EACH(item, Tile::ITEMS) *Tile::own_item(stage, item) = held[item];
  }
};

}  // namespace mma_gemm
