// A tiled GEMM without the tensor cores: D = A B + bias, for any floats, sizes and alignment.
//
// A CTA takes a square tile, and each of its 16 x 16 threads a few blocks of 4 x 4 sums. The next K
// tile waits in registers while this one is multiplied from shared memory. Each sum takes its terms
// in order, so the tiling changes no bit.
//
// The Config has:
//   Element, Result, A_IS_K_MAJOR, B_IS_K_MAJOR, HAS_BIAS       As in wgmma_traits.cuh.
//   BLOCK                                                       The side of a tile: 64 or 128.
#pragma once

#include <common/memory.cuh>

namespace simt_gemm {

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Sum = Either<is_same<Element, double>, double, float>;
  static constexpr int THREADS = 256, ITEMS = 4;  // A thread copies so many of each operand.
  static constexpr int BLOCK_K = THREADS * ITEMS / C::BLOCK;
  static constexpr int OWN = C::BLOCK / 16;  // A thread's rows, and its columns.
  static_assert(OWN % 4 == 0);

  struct Matrices {
    const Element* start;
    i64 pitch, batch_stride;
  };
  struct Sizes {
    i64 batch, m, n, k;
  };
  // Spare columns put neighbouring terms in different banks.
  struct alignas(16) Tile {
    Sum terms[BLOCK_K][C::BLOCK + 4];
  };

  // A thread's part of the copying of one operand. Neighbouring threads read neighbouring elements.
  template <bool IS_K_MAJOR>
  struct Copier {
    static constexpr int LINE = IS_K_MAJOR ? BLOCK_K : C::BLOCK;

    const Element* start;
    i64 pitch, count;  // The latter are the rows of A or the columns of B from `start` on.
    Element held[ITEMS] = {};

    DEVICE Copier(const Matrices& from, i64 batch, i64 first, i64 all)
        : start(from.start + batch * from.batch_stride + first * (IS_K_MAJOR ? from.pitch : 1)),
          pitch(from.pitch),
          count(all - first) {}

    DEVICE static u32 line(int item) { return thread_index() / LINE + item * (THREADS / LINE); }
    DEVICE static u32 term(int item) { return IS_K_MAJOR ? thread_index() % LINE : line(item); }
    DEVICE static u32 across(int item) { return IS_K_MAJOR ? line(item) : thread_index() % LINE; }

    DEVICE void fetch(i64 first_term, i64 terms) {
      EACH(i, ITEMS) {
        const i64 k = first_term + term(i);
        held[i] = load(start, IS_K_MAJOR ? across(i) * pitch + k : k * pitch + across(i),
                       across(i) < count && k < terms);
      }
    }
    DEVICE void put(Tile& to) const {
      EACH(i, ITEMS) to.terms[term(i)][across(i)] = held[i];
    }
  };

  // The tile's row or column for one of those of the thread at `place`.
  DEVICE static u32 in_tile(u32 place, int own) { return own / 4 * 64 + 4 * place + own % 4; }

  DEVICE static void read(Sum (&to)[OWN], const Sum* term, u32 place) {
    EACH(block, OWN / 4) {
      const auto four = *reinterpret_cast<const Vector<Sum, 4>*>(term + in_tile(place, 4 * block));
      EACH(i, 4) to[4 * block + i] = four.elements[i];
    }
  }

  // The grid follows the bound of a device size, so a CTA may have no tile.
  DEVICE static void run(const Matrices& a, const Matrices& b, const typename C::Result* bias,
                         typename C::Result* result, const Sizes& sizes) {
    BLOCK_SHARED Tile a_tiles[2], b_tiles[2];
    await_previous_kernel();
    const u32 tiles_m = (sizes.m + C::BLOCK - 1) / C::BLOCK;
    const u32 tiles_n = (sizes.n + C::BLOCK - 1) / C::BLOCK;
    if (block_index() >= sizes.batch * tiles_m * tiles_n) return;
    const i64 batch = block_index() / tiles_n / tiles_m;
    const i64 top = i64(block_index() / tiles_n % tiles_m) * C::BLOCK;
    const i64 left = i64(block_index() % tiles_n) * C::BLOCK;
    const u32 y = thread_index() / 16;
    const u32 x = thread_index() % 16;

    Copier<C::A_IS_K_MAJOR> of_a(a, batch, top, sizes.m);
    Copier<C::B_IS_K_MAJOR> of_b(b, batch, left, sizes.n);
    of_a.fetch(0, sizes.k);
    of_b.fetch(0, sizes.k);
    Sum sums[OWN][OWN] = {};
    NO_UNROLL for (i64 first = 0; first < sizes.k; first += BLOCK_K) {
      const u32 stage = u32(first) / BLOCK_K % 2;
      of_a.put(a_tiles[stage]);
      of_b.put(b_tiles[stage]);
      block_barrier();
      of_a.fetch(first + BLOCK_K, sizes.k);
      of_b.fetch(first + BLOCK_K, sizes.k);
      EACH(k, BLOCK_K) {
        Sum rows[OWN], columns[OWN];
        read(rows, a_tiles[stage].terms[k], y);
        read(columns, b_tiles[stage].terms[k], x);
        EACH(i, OWN * OWN) sums[i / OWN][i % OWN] += rows[i / OWN] * columns[i % OWN];
      }
    }
    EACH(j, OWN) {
      const i64 column = left + in_tile(x, j);
      const Sum own_bias = load(bias, column, C::HAS_BIAS && column < sizes.n);
      EACH(i, OWN) {
        const i64 row = top + in_tile(y, i);
        store(result, (batch * sizes.m + row) * sizes.n + column, sums[i][j] + own_bias,
              row < sizes.m && column < sizes.n);
      }
    }
  }
};

}  // namespace simt_gemm
