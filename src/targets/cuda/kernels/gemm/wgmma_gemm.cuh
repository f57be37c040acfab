// A persistent, warp-specialised GEMM for sm_90a: D = epilogue(prologue(A) B * scale + bias), in
// int8, FP8, 16 bits or TF32. With TMA's im2col mode it is also an implicit GEMM convolution. The
// scheme is that of CUTLASS 3's Hopper kernels, with the epilogue on warps of its own.
//
//   one producer thread        consumer warpgroups             epilogue warps
//   -------------------        -------------------             --------------
//   operands.acquire(n)
//   TMA loads K tile n   --->  operands.wait(n)
//                              prologue, in place
//                              wgmma, 64 rows each
//                        <---  operands.release(n)
//                              ... after the last K tile:
//                              staged.acquire(m)               load a residual, and the like
//                              scale, bias, and write
//                              the tile to shared memory
//                              staged.submit(m)          --->  staged.wait(m)
//                              start on the next tile          generated epilogue, and its stores
//                                                        <---  staged.release(m)
//
// A cluster serves one of two purposes:
//
// - TMA multicast. Its CTAs have tiles one above the other, which need the same B. Each loads a
//   share of B's tile for them all, so a stage is free only when the consumers of every CTA have
//   released it. See Producer::load_b() and Consumer::release().
// - Split-K, for a long K with too few tiles to occupy every SM. Its CTAs have one tile, and a part
//   of K each. Each owns some of the rows. It is sent every CTA's partial sums for those, through
//   distributed shared memory, and adds them as its epilogue reads them. See
//   Consumer::write_staging() and Fragment::read().
//
// gemm/wgmma_traits.cuh lists what the Config must have.
#pragma once

#include <arch/wgmma.cuh>
#include <conv/im2col.cuh>
#include <conv/zero_padding.cuh>
#include <gemm/next_weights.cuh>
#include <gemm/wgmma_epilogue.cuh>

namespace wgmma_gemm {

template <class C>
struct Shared {
  using ATile = Swizzled<C::LAYOUT.a_rows, 1>;
  using BTile = Swizzled<C::BLOCK_N, 1>;
  struct Barriers {
    Ring<C::STAGES> operands;
    // Wide accumulators are written lane by lane, and compute-sanitizer's racecheck does not credit
    // one lane's arrival to another.
    Ring<C::STAGING_STAGES, C::SPLIT_K == 1 && !is_narrow<typename C::Staged>> staged;
  };
  static_assert(sizeof(Barriers) <= C::Layout::BARRIER_BYTES);
  static_assert(sizeof(Staging<C>) * C::STAGING_STAGES == C::LAYOUT.scale_bias - C::LAYOUT.staging);

  // These two hold K tile number `k_tile` of an output tile, which is in item n of the pipeline.
  DEVICE static ATile& a(u32 n) {
    return swizzled_shared<ATile>(C::LAYOUT.a)[n / C::ITEMS_PER_A % C::LAYOUT.a_stages];
  }
  DEVICE static BTile& b(u32 n, int k_tile) {
    return swizzled_shared<BTile>(C::LAYOUT.b)[C::B_IS_RESIDENT ? k_tile : n % C::STAGES];
  }
  DEVICE static Staging<C>& staging(u32 m) {
    return swizzled_shared<Staging<C>>(C::LAYOUT.staging)[m % C::STAGING_STAGES];
  }
  // The scales and biases of the tile's columns. Each warpgroup has a copy, as they do not run in
  // step.
  DEVICE static auto& scale_bias(int warpgroup) {
    return swizzled_shared<typename C::ScaleBias[C::COLUMN_PAIRS]>(C::LAYOUT.scale_bias)[warpgroup];
  }
  DEVICE static auto& operands() { return swizzled_shared<Barriers>(C::LAYOUT.barriers)->operands; }
  DEVICE static auto& staged() { return swizzled_shared<Barriers>(C::LAYOUT.barriers)->staged; }

  DEVICE static void init_barriers() {
    operands().init(1, C::CONSUMER_WARPS * C::MULTICAST);
    // Under split-K the staging is full when all the partial sums' bytes have landed.
    staged().init(C::SPLIT_K == 1 ? C::CONSUMER_WARPS : 1, C::EPILOGUE_WARPS);
    if (C::SPLIT_K > 1)
      staged().full[0].arrive_and_expect_bytes(C::BLOCK_M * C::BLOCK_N * sizeof(float));
    fence_mbarrier_init();
  }
};

template <class C>
DEVICE void wait_for_staging(u32 m) {
  Shared<C>::staged().wait(m);
}

// ---- The producer ------------------------------------------------------------------------------

template <class C>
struct Producer {
  using Smem = Shared<C>;
  static constexpr int ITEMS = C::K_TILES / C::K_TILES_PER_ITEM;  // Of one output tile.

  const TensorMap &a, &b;
  const TileScheduler<C>& tiles;
  const Im2col<C>& im2col;
  Tile<C> tile = {};
  WindowOrigin window = {};  // Of the tile's first row.

  DEVICE void move_to(u32 t) {
    tile = tiles[t];
    if (C::IS_CONVOLUTION) window = im2col.window_of(tile.row, tile.column);
  }

  // Split-K gives each CTA a run of the K tiles. The taps change fastest, as they reread pixels.
  DEVICE static u32 tap_of(u32 k_tile) {
    return (C::split_k_rank() * C::K_TILES + k_tile) % C::TAPS;
  }
  DEVICE static int k_of(u32 k_tile) {
    return (C::split_k_rank() * C::K_TILES + k_tile) / C::TAPS * C::BLOCK_K;
  }

  template <bool IS_K_MAJOR>
  DEVICE static BoxOrigin box_at(int m_or_n, int k_tile, int matrix) {
    const int k = k_of(k_tile);
    return IS_K_MAJOR ? BoxOrigin{k, m_or_n, matrix} : BoxOrigin{m_or_n, k, matrix};
  }

  DEVICE static bool brings_a(int k_tile) { return u32(k_tile) % C::SHARED_TAPS == 0; }

  DEVICE void load_a(u32 n, int k_tile) const {
    if (!brings_a(k_tile)) return;
    Mbarrier& full = Smem::operands().full[n % C::STAGES];
    if constexpr (C::IS_CONVOLUTION) {
      tma_load_im2col<C::AXES>(
          &Smem::a(n), full, a,
          {window.channel + k_of(k_tile), window.x, window.y, window.z, window.image},
          Im2col<C>::offset_of(tap_of(k_tile)));
    } else {
      EACH(box, C::BLOCK_M / C::A_BOX) {
        tma_load(Smem::a(n).panel[0][box * C::A_BOX], full, a,
                 box_at<C::A_IS_K_MAJOR>(tile.row + box * C::A_BOX, k_tile,
                                         C::A_IS_BATCHED * tile.batch));
      }
    }
  }

  template <int CTAS>
  DEVICE void load_b_tile(u32 n, int k_tile) const {
    EACH(i, (C::BLOCK_N / C::B_BOX + CTAS - 1) / CTAS) {
      const int own = (i * CTAS + (CTAS > 1 ? C::multicast_rank() : 0)) * C::B_BOX;
      if (own >= C::BLOCK_N) break;
      tma_load<CTAS>(Smem::b(n, k_tile).panel[0][own], Smem::operands().full[n % C::STAGES], b,
                     box_at<C::B_IS_K_MAJOR>(tile.column_of(own), k_tile,
                                             C::B_IS_BATCHED ? tile.batch : tap_of(k_tile)));
    }
  }

  // This tells the stage's mbarrier to expect the bytes of both A and B, so it comes before
  // load_a(). Under TMA multicast the CTAs take B's boxes in turn, and each CTA's mbarrier expects
  // the whole tile, whichever CTA has asked for it.
  DEVICE void load_b(u32 n, int k_tile) const {
    constexpr u32 B_BYTES = C::K_TILES_PER_ITEM * sizeof(typename Smem::BTile);
    const u32 a_bytes = brings_a(k_tile) ? (C::BLOCK_M + C::HALO) * C::Layout::K_TILE_BYTES : 0;
    Mbarrier& full = Smem::operands().full[n % C::STAGES];
    if (C::B_IS_RESIDENT && n >= ITEMS) return full.arrive_and_expect_bytes(a_bytes);
    full.arrive_and_expect_bytes(a_bytes + B_BYTES);
    if (C::MULTICAST > 1 && tile.shares_b) return load_b_tile<C::MULTICAST>(n, k_tile);
    NO_UNROLL for (int i = 0; i < C::K_TILES_PER_ITEM; ++i) load_b_tile<1>(n, k_tile + i);
  }

  DEVICE void run(const NextWeights& next_weights) {
    // Weights fill the pipeline while the previous kernel still runs.
    constexpr int EARLY = !C::B_IS_WEIGHT ? 0 : ITEMS < C::STAGES ? ITEMS : C::STAGES;
    u32 t = tiles.first(), n = 0;
    move_to(t);
    NO_UNROLL for (int item = 0; item < EARLY; ++item) load_b(item, item * C::K_TILES_PER_ITEM);
    await_previous_kernel();
    EACH(item, EARLY) load_a(n++, item * C::K_TILES_PER_ITEM);
    for (int item = EARLY;; move_to(t)) {
      NO_UNROLL for (; item < ITEMS; ++item) {
        Smem::operands().acquire(n);
        load_b(n, item * C::K_TILES_PER_ITEM);
        load_a(n, item * C::K_TILES_PER_ITEM);
        ++n;
      }
      t = tiles.after(t);
      if (t >= tiles.count()) break;
      item = 0;
    }
    const bool is_one_wave = tiles.count() * C::CLUSTER <= gridDim.x;
    if (is_one_wave) next_weights.prefetch_in_bulk();
    // Drain the ring before exit: the other CTAs of a multicast cluster still arrive on this CTA's
    // mbarriers.
    if (C::MULTICAST > 1) {
      EACH(i, C::STAGES) Smem::operands().acquire(n + i);
    }
  }
};

// ---- The prologue ------------------------------------------------------------------------------

// See common/epilogue.cuh. A thread rewrites one 16-byte chunk of A's tile in each of four of its
// warp's rows. What lies beyond K stays zero.
template <class C>
struct OperandFragment {
  using Element = typename C::Element;
  static constexpr int ITEMS = 4, V = 8;
  static constexpr bool HAS_WHOLE_TILES = C::K % (C::BLOCK_K * C::SPLIT_K) == 0;

  u32 n, first_vector;

  DEVICE void wait() const { Shared<C>::operands().wait(n); }
  DEVICE u32 vector() const { return first_vector + threadIdx.x % 8; }
  // A thread beyond K repeats the last vector's work, which is faster than divergence.
  DEVICE i64 at(int /*k*/) const {
    return HAS_WHOLE_TILES ? vector() : op::min<u32>(vector(), C::K / V - 1);
  }
  DEVICE bool has(int /*k*/) const { return true; }
  // Otherwise each K tile would wait for its part of an array that every row reads.
  template <class T>
  DEVICE void prefetch(const T* of_columns) const {
    constexpr int SECTOR = 32;
    if (n == 0 && threadIdx.x * SECTOR < C::K * sizeof(T))
      prefetch_l1(of_columns + threadIdx.x * SECTOR / sizeof(T));
  }
  DEVICE Element* chunk(int k) const {
    const u32 row = threadIdx.x / 32 * 16 + 4 * k + threadIdx.x % 32 / 8;
    return reinterpret_cast<Element*>(&Shared<C>::a(n).panel[0][row][(threadIdx.x ^ row) % 8]);
  }
  DEVICE void read(float (&to)[V], int k, int /*distance*/) const { load(to, chunk(k), 0, true); }
  DEVICE void write(const float (&x)[V], int k) const {
    store(chunk(k), 0, x, HAS_WHOLE_TILES || vector() < C::K / V);
  }
};

// ---- Consumers ---------------------------------------------------------------------------------

// One warp of a consumer warpgroup, with 16 rows of the tile.
template <class C>
struct Consumer {
  using Smem = Shared<C>;
  using Element = typename C::Element;
  using Accumulator = Either<is_byte<Element>, i32, float>;
  using Biased = Either<is_same<typename C::Result, i32>, i32, float>;
  static constexpr int ACCUMULATORS = C::BLOCK_N / 2;  // Of a thread.
  // An instruction takes 32 bytes of K. A narrow layer does not need all four of a K tile.
  static constexpr int K_STEPS = C::K < C::BLOCK_K ? (C::K * sizeof(Element) + 31) / 32 : 4;

  const int warp, lane;
  u32 n = 0;  // The next item of the operands' ring.
  Accumulator sums[ACCUMULATORS] = {};
  typename C::ScaleBias own_scale_bias = {};  // Each thread of the warpgroup loads one pair's.

  template <bool IS_K_MAJOR, int ROWS>
  DEVICE static u64 descriptor_of(const Swizzled<ROWS, 1>& tile, int first, int step) {
    // An M-major or N-major tile is made of boxes with 64 rows of K, of which a step takes 16.
    return IS_K_MAJOR ? k_major_descriptor(tile, first, step)
                      : descriptor(tile.panel[0][first], step * 16 * 128, 64 * 128);
  }

  // Under TMA multicast every CTA's producer writes to this stage, so each must hear of it.
  DEVICE void release(u32 item) const {
    if constexpr (C::MULTICAST == 1) {
      Smem::operands().release(item);
    } else if (lane < C::MULTICAST) {
      Smem::operands().empty[item % C::STAGES].arrive_in_cta(lane);
    }
  }

  DEVICE static bool has_new_columns(u32 m) { return C::HAS_BIAS && (!C::B_IS_RESIDENT || m == 0); }

  // Under split-K, only the first CTA adds the bias.
  DEVICE void load_scale_bias(ColumnOperands<C> from, Tile<C> tile, u32 m) {
    const int own = threadIdx.x % 128 * 2;
    if (!has_new_columns(m) || own >= C::BLOCK_N) return;
    EACH(e, 2) {
      const int column = tile.column_of(own + e);
      if (C::IS_SCALED) own_scale_bias.elements[e] = load(from.scale, column, column < C::N);
      own_scale_bias.elements[2 * C::IS_SCALED + e] =
          load(from.bias, column, C::split_k_rank() == 0 && column < C::N);
    }
  }

  DEVICE void share_scale_bias(u32 m) const {
    if (!has_new_columns(m)) return;
    if (m > 0) warpgroup_barrier(warp / 4);
    if (threadIdx.x % 128 < C::BLOCK_N / 2)
      Smem::scale_bias(warp / 4)[threadIdx.x % 128] = own_scale_bias;
    warpgroup_barrier(warp / 4);
  }

  // One item is always in flight, so that the tensor cores have work while this warp waits.
  template <int COUNT, class Prologue>
  DEVICE void main_loop(Accumulator (&d)[COUNT], const Prologue& prologue) {
    fence_registers(d);
    NO_UNROLL for (int k_tile = 0; k_tile < C::K_TILES; k_tile += C::K_TILES_PER_ITEM) {
      if constexpr (C::HAS_PROLOGUE) {
        prologue(OperandFragment<C>{n, u32(Producer<C>::k_of(k_tile)) / 8});
        fence_async_proxy();
        warpgroup_barrier(warp / 4);
      } else {
        Smem::operands().wait(n);
      }
      wgmma_fence();
      EACH(j, C::K_TILES_PER_ITEM) {
        // The swizzle follows from the address, so a descriptor can start at any row.
        const u32 tap = C::ITEMS_PER_A == 1 ? j : u32(k_tile) % C::SHARED_TAPS;
        const int row = warp / 4 * 64 + tap * C::DILATION_W;
        EACH(i, K_STEPS) {
          C::wgmma(d, descriptor_of<C::A_IS_K_MAJOR>(Smem::a(n), row, i),
                   descriptor_of<C::B_IS_K_MAJOR>(Smem::b(n, k_tile + j), 0, i),
                   k_tile > 0 || j > 0 || i > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) release(n - 1);
      ++n;
    }
    wgmma_wait();
    release(n - 1);
    fence_registers(d);
  }

  // A group is 16 columns, of which a thread holds eight accumulators.
  DEVICE void apply_scale_bias(Biased (&x)[8], int group) const {
    EACH(pair, 2 * C::HAS_BIAS) {
      Biased scale_bias[sizeof(own_scale_bias) / sizeof(typename C::Bias)];
      load(scale_bias, Smem::scale_bias(warp / 4)[8 * group + 4 * pair + lane % 4].elements, 0,
           true);
      EACH(i, 4) {
        if constexpr (C::IS_SCALED) x[4 * pair + i] *= scale_bias[i % 2];
        x[4 * pair + i] += scale_bias[2 * C::IS_SCALED + i % 2];
      }
    }
  }

  // The rows of the staging whose addresses this thread gives: one for stmatrix, and otherwise two.
  struct StagedRows {
    typename C::Staged* of[2];
  };
  DEVICE StagedRows staged_rows(u32 m, const TileScheduler<C>& tiles, Tile<C> tile) const {
    const auto at = [&](int own) {
      const int row = tiles.staged_row(tile, 16 * warp % C::EPILOGUE_M + own);
      return Smem::staging(m).sums[C::split_k_rank()][row];
    };
    return {{at(is_narrow<typename C::Staged> ? lane % 16 : lane / 4), at(lane / 4 + 8)}};
  }

  // Under split-K, the partial sums go to the CTA that owns this warp's rows.
  DEVICE void stage_group(Biased (&x)[8], int group, StagedRows rows) const {
    using T = typename C::Staged;
    apply_scale_bias(x, group);
    if constexpr (is_narrow<T>) {
      u32 fragment[4];
      EACH(i, 4) fragment[i] = T::pack(x[2 * i], x[2 * i + 1]);
      stmatrix(rows.of[0] + 16 * group + lane / 16 * 8, fragment);
    } else {
      EACH(i, 4) {
        T* to = rows.of[i % 2] + 16 * group + i / 2 * 8 + lane % 4 * 2;
        if constexpr (C::SPLIT_K == 1) {
          *reinterpret_cast<Vector<T, 2>*>(to) = {{x[2 * i], x[2 * i + 1]}};
        } else {
          const u32 owner = 16 * warp / C::EPILOGUE_M;
          store_to_cta(owner, to, x[2 * i], x[2 * i + 1], Smem::staged().full[0]);
        }
      }
    }
  }

  // A pixel that is not finite leaves no finite sum in its row, so one column tells for the tile.
  // A thread's first and third accumulators are in its two rows.
  DEVICE bool has_met_non_finite() const {
    return __any_sync(ALL_LANES, !(op::abs(float(sums[0]) + float(sums[2])) < infinity()));
  }

  // This is rare, so nothing is unrolled. Registers cannot be indexed, so the sums are shifted in.
  DEVICE void stage_without_padding(StagedRows to, const Im2col<C>& im2col, Tile<C> tile,
                                    int rows) const {
    NO_UNROLL for (int group = 0; group < C::BLOCK_N / 16; ++group) {
      Biased x[8] = {};
      NO_UNROLL for (int i = 0; i < 8; ++i) {
        const int row = tile.row + 16 * warp + lane / 4 + i / 2 % 2 * 8;
        const int column = tile.column_of(16 * group + i / 4 * 8 + lane % 4 * 2 + i % 2);
        EACH(j, 7) x[j] = x[j + 1];
        if (row < rows && column < C::N)
          x[7] = Biased(sum_without_padding(im2col, row, column, C::split_k_rank()));
      }
      __syncwarp();
      stage_group(x, group, to);
    }
  }

  // Hands the accumulators of this CTA's tile number m to the epilogue. Split-K needs no ring: a
  // cluster has only one tile, and the remote stores themselves complete the mbarrier.
  DEVICE void stage(u32 m, const Im2col<C>& im2col, const TileScheduler<C>& tiles,
                    Tile<C> tile) const {
    const StagedRows to = staged_rows(m, tiles, tile);
    share_scale_bias(m);
    if (C::SPLIT_K == 1) Smem::staged().acquire(m);
    if (C::IS_ZERO_PADDED && __builtin_expect(has_met_non_finite(), false)) {
      stage_without_padding(to, im2col, tile, tiles.rows());
    } else {
      EACH(group, C::BLOCK_N / 16) {
        Biased x[8];
        EACH(i, 8) x[i] = Biased(sums[8 * group + i]);
        stage_group(x, group, to);
      }
    }
    __syncwarp();
    if (C::SPLIT_K == 1) Smem::staged().submit(m);
  }
};

// ---- The kernel --------------------------------------------------------------------------------

template <class Config>
struct Kernel {
  using C = Traits<Config>;
  using Fragment = wgmma_gemm::Fragment<C>;
  using OperandFragment = wgmma_gemm::OperandFragment<C>;
  static constexpr int THREADS = C::THREADS;

  // The grid has at most one cluster for each tile. Under split-K it has exactly one.
  template <class Prologue, class Epilogue>
  DEVICE static void run(const TensorMap& a, const TensorMap& b, ColumnOperands<C> columns,
                         const TileScheduler<C>& tiles, const Im2col<C>& im2col,
                         const Residual<C>& residual, const NextWeights& next_weights,
                         const Prologue& prologue, const Epilogue& epilogue) {
    const int warp = warp_index();
    if (threadIdx.x == 0) Shared<C>::init_barriers();
    if (threadIdx.x == 32) {
      a.prefetch();
      b.prefetch();
    }
    __syncthreads();
    if (C::CLUSTER > 1) cluster_sync_relaxed();
    if (warp == C::CONSUMER_WARPS) {
      if (elect_one()) Producer<C>{a, b, tiles, im2col}.run(next_weights);
      return;
    }

    u32 t = tiles.first(), m = 0;  // The tile's number in the grid, and among this CTA's.
    Tile<C> tile = tiles[t];
    const auto is_last = [&] { return C::SPLIT_K > 1 || tiles.after(t) >= tiles.count(); };
    const auto advance = [&] {
      t = tiles.after(t);
      ++m;
      tile = tiles[t];
    };
    if (warp < C::CONSUMER_WARPS) {
      // With a longer K, the epilogue has time to wait for its residual.
      constexpr bool PREFETCHES_RESIDUAL = C::K_TILES <= 4;
      Consumer<C> consumer{warp, int(threadIdx.x % 32)};
      if (!C::BIAS_IS_WEIGHT) await_previous_kernel();
      for (;; advance()) {
        consumer.load_scale_bias(columns, tile, m);
        if (PREFETCHES_RESIDUAL) residual.prefetch(tiles, tile);
        if (m == 0) await_previous_kernel();
        consumer.main_loop(consumer.sums, prologue);
        consumer.stage(m, im2col, tiles, tile);
        if (is_last()) break;
      }
    } else {
      await_previous_kernel();
    }

    // The consumers arrive here at their last tile, and help with its epilogue.
    const u32 rank =
        warp < C::CONSUMER_WARPS ? C::EPILOGUE_WARPS + warp : warp - C::CONSUMER_WARPS - 1;
    for (;; advance()) {
      run_epilogue(Shared<C>::staging(m), tiles, tile, m, rank,
                   C::EPILOGUE_WARPS + (is_last() ? C::CONSUMER_WARPS : 0), epilogue);
      // Even a warp with no rows waits: under split-K, no CTA may write to one that has exited.
      wait_for_staging<C>(m);
      if (is_last()) break;
      __syncwarp();
      Shared<C>::staged().release(m);
    }
  }
};

}  // namespace wgmma_gemm
