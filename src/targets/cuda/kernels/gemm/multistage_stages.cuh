// The pipeline of multistage.cuh: how a K tile lies in shared memory, and the warps that load it.
#pragma once

#include <gemm/multistage_layout.h>

#include <arch/wgmma.cuh>
#include <gemm/next_weights.cuh>
#include <gemm/packed_weights.cuh>
#include <gemm/paired_columns.cuh>

namespace multistage {

using packed_weights::Bytes16;
using packed_weights::WeightRun;

template <class Config>
struct Traits : Config {
  using Column = PairedColumn<Config::N, Config::PAIR_DISTANCE>;

  static constexpr shared_layout::Multistage LAYOUT = {
      Config::BITS,    Config::GROUP_SIZE, Config::BLOCK_M, Config::TILES,
      Config::WARPS_N, Config::WARPS_K,    Config::RUNS,    Config::STAGES};
  static constexpr u32 PRODUCERS = 32 * shared_layout::Multistage::PRODUCER_WARPS;
  static constexpr u32 BLOCK_N = LAYOUT.block_n, BLOCK_K = LAYOUT.block_k;
  static constexpr u32 K_TILES = (Config::K + BLOCK_K - 1) / BLOCK_K;
  // A run of weights meets EIGHTS times 16 bytes of a row.
  static constexpr u32 RUN_K = WeightRun<Config>::WEIGHTS, EIGHTS = RUN_K / 8;
  static constexpr u32 SCALE_FOURS = LAYOUT.scale_fours, FOUR_GROUPS = LAYOUT.four_groups;
  static_assert(Config::K % 8 == 0 && Config::BLOCK_M % 8 == 0 && Config::STAGES >= 2);
};

// One K tile, in chunks of 16 bytes. Its swizzles give different banks to the eight chunks that are
// read at once. They keep each chunk within its 128 bytes, which cp.async needs to copy them as
// one.
template <class C>
struct Stage {
  static constexpr u32 COLUMN_CHUNKS = C::BLOCK_K / C::RUN_K, ROW_CHUNKS = C::BLOCK_K / 8;

  u32 k_tile;

  template <class T>
  DEVICE T* part(int offset) const {
    return swizzled_shared<T>(k_tile % C::STAGES * C::LAYOUT.stage_bytes + offset);
  }

  // A warp reads four neighbouring chunks of two lines, or one chunk of eight.
  template <u32 CHUNKS>
  DEVICE static u32 place_of(u32 line, u32 chunk) {
    return line * CHUNKS + (chunk ^ (line % 2 * 4 + line / 2 % 4) % CHUNKS);
  }

  // Here and below, a column or a row is counted within the CTA.
  DEVICE Bytes16& weights(u32 column, u32 run) const {
    return part<Bytes16>(C::LAYOUT.weights)[place_of<COLUMN_CHUNKS>(column, run)];
  }
  DEVICE Bytes16* scales(u32 column) const {
    return part<Bytes16>(C::LAYOUT.scales) + column * C::SCALE_FOURS;
  }

  DEVICE WeightRun<C> weight_run(u32 column, u32 run) const {
    const u32 group = (k_tile * C::BLOCK_K % C::FOUR_GROUPS + run * C::RUN_K) / C::GROUP_SIZE;
    return {weights(column, run), load(scales(column)->elements, group, C::BITS < 16)};
  }

  // The activations as wgmma reads them.
  DEVICE auto& panels() const { return *part<Swizzled<C::BLOCK_M, C::BLOCK_K / 64>>(C::LAYOUT.a); }

  DEVICE Bytes16& activations(u32 row, u32 chunk) const {
    auto* all = part<Bytes16>(C::LAYOUT.a);
    if (C::USES_WGMMA) return all[(chunk / 8 * C::BLOCK_M + row) * 8 + (chunk ^ row) % 8];
    if (C::EIGHTS == 1) return all[place_of<ROW_CHUNKS>(row, chunk)];
    // The lanes of a quad read chunks that lie EIGHTS apart.
    return all[row * ROW_CHUNKS + (chunk ^ row % 2 ^ (C::EIGHTS == 4 ? chunk / 8 % 2 * 2 : 0))];
  }
};

// What a CTA takes, and how its producer warps load that. Beyond K they load zeros. Beyond the last
// column or row they load that one again, which takes fewer instructions; those sums are not
// stored.
template <class C>
struct Work {
  static constexpr u32 AHEAD = C::STAGES - 1;  // The K tiles that are on their way.
  static constexpr bool HAS_WHOLE_TILES = C::K % C::BLOCK_K == 0;

  const char* b;
  const typename C::Element* a;
  i64 pitch;
  u32 first_tile, first_row, rows;

  // Calls `visit(line, chunk)` for this thread's share of a K tile. Neighbouring threads take
  // neighbouring chunks.
  template <u32 LINES, u32 CHUNKS, class Visit>
  DEVICE static void for_own_chunks(const Visit& visit) {
    EACH(round, int((LINES * CHUNKS + C::PRODUCERS - 1) / C::PRODUCERS)) {
      const u32 own = thread_index() % C::PRODUCERS;
      // The first form lets the compiler see that a thread keeps to one chunk of its lines.
      const bool is_even = C::PRODUCERS % CHUNKS == 0;
      const u32 i = own + round * C::PRODUCERS;
      const u32 line = is_even ? own / CHUNKS + round * (C::PRODUCERS / CHUNKS) : i / CHUNKS;
      if (line < LINES) visit(line, (is_even ? own : i) % CHUNKS);
    }
  }

  // Copies one of the CHUNKS that a column has from its byte `start` on.
  template <u32 CHUNKS>
  DEVICE void copy(Bytes16& to, u32 own, u32 start, u32 chunk, bool is_whole) const {
    const u32 column =
        op::min<u32>(C::Column::column_of(first_tile + own / 16, own % 16), C::N - 1);
    const bool exists = is_whole || chunk < CHUNKS;
    cp_async_streamed(&to, b + start + 16 * (exists ? chunk : 0) + u64(column) * C::PITCH, exists);
  }

  DEVICE void load_weights(Stage<C> to) const {
    constexpr u32 RUNS = (C::K + C::RUN_K - 1) / C::RUN_K;
    for_own_chunks<C::BLOCK_N, Stage<C>::COLUMN_CHUNKS>([&](u32 column, u32 run) {
      copy<RUNS>(to.weights(column, run), column, 0, to.k_tile * Stage<C>::COLUMN_CHUNKS + run,
                 HAS_WHOLE_TILES);
    });
    if constexpr (C::BITS < 16) {
      constexpr u32 FOURS = (C::K + C::FOUR_GROUPS - 1) / C::FOUR_GROUPS;
      const u32 first = to.k_tile * C::BLOCK_K / C::FOUR_GROUPS;
      for_own_chunks<C::BLOCK_N, C::SCALE_FOURS>([&](u32 column, u32 four) {
        copy<FOURS>(to.scales(column)[four], column, C::SCALES_AT, first + four,
                    HAS_WHOLE_TILES && C::LAYOUT.lines_up);
      });
    }
  }

  DEVICE void load_activations(Stage<C> to) const {
    for_own_chunks<C::BLOCK_M, Stage<C>::ROW_CHUNKS>([&](u32 row, u32 chunk) {
      const u32 k = to.k_tile * C::BLOCK_K + 8 * chunk;
      const bool exists = HAS_WHOLE_TILES || k < C::K;
      const auto* from = a + (exists ? k : 0) + (first_row + op::min(row, rows - 1)) * pitch;
      cp_async(&to.activations(row, chunk), from, exists);
    });
  }

  // Each K tile is one group of copies, even past the end.
  DEVICE void fill_pipeline() const {
    constexpr u32 EARLY = !C::B_IS_WEIGHT ? 0 : AHEAD < C::K_TILES ? AHEAD : C::K_TILES;
    NO_UNROLL for (u32 k_tile = 0; k_tile < EARLY; ++k_tile) load_weights({k_tile});
    await_previous_kernel();
    NO_UNROLL for (u32 k_tile = 0; k_tile < AHEAD; ++k_tile) {
      if (!C::B_IS_WEIGHT && k_tile < C::K_TILES) load_weights({k_tile});
      if (k_tile < C::K_TILES) load_activations({k_tile});
      cp_async_commit();
    }
    cp_async_wait<AHEAD - 1>();
  }

  // While K tile `k_tile` is multiplied: refills the stage before it, and waits for the one after.
  DEVICE void produce(u32 k_tile, const NextWeights& next) const {
    if (k_tile + AHEAD < C::K_TILES) {
      load_weights({k_tile + AHEAD});
      load_activations({k_tile + AHEAD});
    } else if (k_tile + 1 == C::K_TILES && thread_index() < 32) {
      next.prefetch_by_lines();
    }
    cp_async_commit();
    cp_async_wait<AHEAD - 1>();
  }
};

}  // namespace multistage
