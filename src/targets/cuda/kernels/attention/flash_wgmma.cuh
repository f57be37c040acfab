// FlashAttention-3 (Shah et al., 2024, arXiv:2407.08608) for sm_90a: persistent and
// warp-specialised, with TMA, wgmma and ping-pong scheduling. The scores are never stored.
//
// A CTA walks tiles of queries. Each consumer warpgroup owns 64 queries of the tile. Two producer
// warps walk the blocks of keys that the block mask shows to be visible, and fill one ring
// together. Item n of that ring has all that step n needs: K of block n, and V of block n - 1.
//
//   matrix producer           label producer            each consumer warpgroup
//   ---------------           --------------            -----------------------
//   q_ring: TMA loads Q  ---------------------------->  q_ring.wait(m)
//   key_ring.acquire(n)       key_ring.acquire(n)
//   TMA loads V[n-1], K[n]    writes the block's label
//                             and its keys' terms
//   key_ring.submit(n)        key_ring.submit(n)  --->  key_ring.wait(n)
//                                                       prefetches terms that vary by query
//                                                       take_turn()
//                                                       wgmma: S = Q K[n]^T and O += P V[n-1]
//                                                       pass_turn(), and wait for both
//                                                 <---  key_ring.release(n)
//                                                       online softmax: P from S
//
// The turns are the ping-pong: while one warpgroup does its softmax, another has the tensor cores.
// Consumers learn which block has come, and where a tile ends, only from the labels.
//
// Packed sequences have a list of their tiles, so that the work follows their own lengths.
//
// The Config has what attention/problem.cuh lists, and:
//   CONSUMERS        The consumer warpgroups: 2, 3 or 4.
//   BLOCK_N          The keys in a block: 64 or 128.
//   SHARED_BYTES     What the launch provides.
#pragma once

#include <arch/wgmma.cuh>
#include <attention/output_fragment.cuh>
#include <attention/score_fragment.cuh>

namespace flash_wgmma {

using attention::LOWEST, attention::Problem, attention::Queries, attention::row_of;

// A block's label is its first key, with flags in the low bits. Bit g says that consumer g must
// evaluate the score_mod there.
constexpr u32 CONTINUES = 16;  // The block is not the first of its tile.
constexpr u32 WANTED = 32;     // Some consumer can see it.
constexpr u32 LABEL_FLAGS = 63;

template <class Config>
struct Traits : Config {
  using Base = Config;
  using Logits = attention::Logits<Config>;
  using Problem = attention::Problem<Config>;
  static constexpr bool VARIES_BY_QUERY = Config::ScoreMod::VARIES_BY_QUERY;

  // Where a mask varies by query, a block may start wherever one of the block mask's does. A
  // sliding window then takes as few blocks as can cover it. But a query's blocks then depend on
  // its tile's other queries.
  static constexpr int KEY_STRIDE =
      VARIES_BY_QUERY && Config::HAS_BLOCK_MASK && !Config::BATCH_INVARIANT ? MASK_BLOCK
                                                                            : Config::BLOCK_N;

  static constexpr int THREADS = 128 * (Config::CONSUMERS + 1), BLOCK_M = 64 * Config::CONSUMERS;
  static constexpr int KEY_PANELS = (Config::KEY_SIZE + 63) / 64;
  static constexpr int VALUE_PANELS = (Config::VALUE_SIZE + 63) / 64;
  static constexpr int STAGES = KEY_PANELS + VALUE_PANELS == 2 ? 4 : 2;
  // Heads of over 128 leave room for only one tile of Q, and for a part of the result at a time.
  static constexpr bool HAS_WIDE_HEADS = KEY_PANELS > 2 || VALUE_PANELS > 2;
  static constexpr int Q_STAGES = HAS_WIDE_HEADS ? 1 : 2;
  static constexpr int OUT_PANELS = VALUE_PANELS == 2 || VALUE_PANELS == 4 ? 2 : 1;
  static_assert(is_narrow<typename Config::Element> && KEY_PANELS <= 4 && VALUE_PANELS <= 4);
  static_assert(Config::BLOCK_N > LABEL_FLAGS && 1 << Config::CONSUMERS <= CONTINUES,
                "a label's fields do not overlap");

  // These share out what the CTA gets at launch: 168, 128 or 96 registers for each thread. Terms
  // that vary by query are not the producers' work.
  static constexpr int CONSUMER_REGISTERS = Config::CONSUMERS == 2   ? (VARIES_BY_QUERY ? 232 : 224)
                                            : Config::CONSUMERS == 3 ? 160
                                                                     : 112;
  static constexpr int PRODUCER_REGISTERS =
      Config::CONSUMERS == 2 ? (VARIES_BY_QUERY ? 40 : 56) : 32;

  struct Shared {
    Swizzled<BLOCK_M, KEY_PANELS> q[Q_STAGES];
    Swizzled<Config::BLOCK_N, KEY_PANELS> k[STAGES];
    Swizzled<Config::BLOCK_N, VALUE_PANELS> v[STAGES];
    // One for each warp, so that a store needs no barrier.
    Swizzled<16, OUT_PANELS> out[4 * Config::CONSUMERS];
    // Used only for terms that are the same for every query.
    alignas(8) typename Logits::Terms terms[STAGES][VARIES_BY_QUERY ? 2 : Config::BLOCK_N];
    u32 label[STAGES];
    Ring<Q_STAGES> q_ring;
    Ring<STAGES> key_ring;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);
  DEVICE static Shared& shared() { return *swizzled_shared<Shared>(0); }
};

// The tiles of this CTA. Neighbouring tiles share a head, so its K and V come from L2. Under a
// causal mask they differ in length, so where there are many, a CTA takes a long one and a short
// one.
template <class C>
struct TileScheduler {
  const typename C::Problem& problem;
  // A list's first row starts with its length. The previous kernel must have ended.
  const u32 listed = C::IS_PACKED ? warp_uniform(problem.tiles[0].batch) : 0;

  DEVICE u32 per_head() const { return u32(problem.queries + C::BLOCK_M - 1) / C::BLOCK_M; }
  DEVICE u32 count() const {
    return problem.heads * (C::IS_PACKED ? listed : problem.batch * per_head());
  }
  DEVICE bool are_paired() const {
    return C::VARIES_BY_QUERY && !C::IS_PACKED && count() >= 2 * gridDim.x;
  }
  DEVICE u32 first() const { return are_paired() ? 2 * blockIdx.x : blockIdx.x; }
  DEVICE u32 after(u32 t) const {
    return !are_paired() ? t + gridDim.x : t % 2 ? t + 2 * gridDim.x - 1 : t + 1;
  }

  // The heads of a listed tile come one after another, so a long sequence spreads over many SMs.
  DEVICE const attention::PackedTile* listed_at(u32 t) const {
    return problem.tiles + (problem.backwards ? listed - t / problem.heads : 1 + t / problem.heads);
  }

  DEVICE Queries operator[](u32 t) const {
    if constexpr (C::IS_PACKED) {
      const attention::PackedTile tile = *listed_at(t);
      return {tile.batch, int(t % problem.heads), tile.row, false, tile.offset, tile.length};
    }
    const u32 turn = t / per_head();
    const u32 i = t % per_head();
    const u32 head = problem.backwards ? problem.batch * problem.heads - 1 - turn : turn;
    const u32 position = !C::VARIES_BY_QUERY ? i : i % 2 ? i / 2 : per_head() - 1 - i / 2;
    return {int(head / problem.heads), int(head % problem.heads), int(position * C::BLOCK_M)};
  }
};

// ---- Producers ---------------------------------------------------------------------------------

template <class C>
struct Producers {
  using Element = typename C::Element;
  using Problem = typename C::Problem;

  DEVICE static u32 flags_of(const Problem& problem, const Queries& at, int key) {
    u32 flags = 0;
    NO_UNROLL for (int g = 0; g < (C::VARIES_BY_QUERY ? C::CONSUMERS : 1); ++g) {
      u32 code = 0;
      EACH(i, C::BLOCK_N / MASK_BLOCK) {
        // What lies beyond the stride is wanted as the start of a later block.
        const u32 counted = MASK_BLOCK * i < C::KEY_STRIDE ? VISIBLE | BIASED : BIASED;
        code |= problem.code(at, at.row + MASK_BLOCK * g, key + MASK_BLOCK * i) & counted;
      }
      if (code & VISIBLE) flags |= WANTED;
      if (code & BIASED) flags |= C::VARIES_BY_QUERY ? 1 << g : (1 << C::CONSUMERS) - 1;
    }
    return flags;
  }

  // Calls `visit` with the label of each block that a tile needs, and of at least one. Each lane
  // looks at one possible start.
  template <class Visit>
  DEVICE static void for_each_block(const Problem& problem, const Queries& tile,
                                    const Visit& visit) {
    const Queries at = problem.with_bound(tile);
    u32 continues = 0;
    constexpr int STRIDES = C::BLOCK_N / C::KEY_STRIDE;  // In a block.
    const int keys = C::IS_PACKED ? warp_uniform(at.length) : problem.keys;
    NO_UNROLL for (int first = 0; first < keys;) {
      const int key = first + threadIdx.x % 32 * C::KEY_STRIDE;
      const u32 label = key | flags_of(problem, at, key);
      u32 wanted = __ballot_sync(ALL_LANES, label & WANTED);
      first += 32 * C::KEY_STRIDE;
      if (!wanted && !continues && first >= keys) wanted = 1;
      NO_UNROLL while (wanted) {
        const int lane = __ffs(wanted) - 1;
        visit(__shfl_sync(ALL_LANES, label, lane) | continues);
        continues = CONTINUES;
        wanted &= STRIDES == 1 ? wanted - 1 : ~(3U << lane);
        if (STRIDES == 2 && lane == 31) first += C::KEY_STRIDE;
      }
    }
  }

  // Loads a tile of Q, K or V from `row` on. Rows past the end of the sequence arrive as zeros.
  template <int ROWS, int PANELS>
  DEVICE static void load_rows(Swizzled<ROWS, PANELS>& to, Mbarrier& full, const TensorMap& map,
                               const Queries& at, int row, int head) {
    if constexpr (!C::IS_PACKED) {
      load_tile<Element>(to, full, map, 0, row, head, at.batch);
    } else if (elect_one()) {
      full.expect_bytes(sizeof(to));
      EACH(i, ROWS / 64) {
        const auto box = Problem::packed_box(at, row + 64 * i);
        EACH(p, PANELS) tma_load(to.panel[p][64 * i], full, map, {64 * p, box.row, head, box.end});
      }
    }
  }

  DEVICE static void load_matrices(const TensorMap& q, const TensorMap& k, const TensorMap& v,
                                   const Problem& problem) {
    auto& shared = C::shared();
    auto& ring = shared.key_ring;
    const TileScheduler<C> tiles = {problem};
    u32 m = 0, n = 0;  // The next items of q_ring and key_ring.
    for (u32 t = tiles.first(); t < tiles.count(); t = tiles.after(t)) {
      const Queries at = tiles[t];
      const int group = u32(at.head) / problem.heads_per_group;
      if (C::IS_PACKED && tiles.after(t) < tiles.count())
        prefetch_l1(tiles.listed_at(tiles.after(t)));
      const auto load_q = [&] {
        shared.q_ring.acquire(m);
        load_rows(shared.q[m % C::Q_STAGES], shared.q_ring.full[m % C::Q_STAGES], q, at, at.row,
                  at.head);
        shared.q_ring.submit(m);
      };
      if (C::Q_STAGES > 1) load_q();
      for_each_block(problem, at, [&](u32 label) {
        const int key = label & ~LABEL_FLAGS;
        load_rows(shared.k[n % C::STAGES], ring.full[n % C::STAGES], k, at, key, group);
        ring.submit(n);
        // The consumers release their Q only when this item tells them that its tile has ended.
        if (C::Q_STAGES == 1 && !(label & CONTINUES)) load_q();
        ring.acquire(++n);
        load_rows(shared.v[n % C::STAGES], ring.full[n % C::STAGES], v, at, key, group);
      });
      ++m;
    }
    ring.submit(n);
  }

  // Terms that are the same for every query are computed here, once for all the consumers.
  DEVICE static void write_labels(const typename C::ScoreMod& mod, const Problem& problem) {
    auto& shared = C::shared();
    const TileScheduler<C> tiles = {problem};
    u32 n = 0;
    const auto submit = [&](u32 label) {
      if (threadIdx.x % 32 == 0) shared.label[n % C::STAGES] = label;
      __syncwarp();
      shared.key_ring.submit(n);
    };
    for (u32 t = tiles.first(); t < tiles.count(); t = tiles.after(t)) {
      const Queries at = tiles[t];
      for_each_block(problem, at, [&](u32 label) {
        if (!C::VARIES_BY_QUERY && label & 1) {
          // Where there are registers for it, the loads do not wait for each other.
          constexpr int AT_ONCE = C::CONSUMERS == 2 ? C::BLOCK_N / 32 : 1;
          NO_UNROLL for (int i = threadIdx.x % 32; i < C::BLOCK_N; i += 32 * AT_ONCE) {
            const int key = (label & ~LABEL_FLAGS) + i;
            typename C::Logits::Terms terms[AT_ONCE];
            EACH(j, AT_ONCE) terms[j] = C::Logits::terms_at(mod, problem, at, 0, key + 32 * j);
            EACH(j, AT_ONCE) shared.terms[n % C::STAGES][i + 32 * j] = terms[j];
          }
        }
        submit(label);
        shared.key_ring.acquire(++n);
      });
    }
    submit(0);  // The last item has only a V.
  }
};

// ---- Consumers ---------------------------------------------------------------------------------

DEVICE bool in_any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }

// One warp of a consumer warpgroup, with 16 queries. A thread has a part of two of them.
template <class C, class Out>
struct Consumer {
  using Element = typename C::Element;
  using Logits = typename C::Logits;
  static constexpr int SCORES = C::BLOCK_N / 2, OUTPUTS = 32 * C::VALUE_PANELS;  // Of a thread.
  static constexpr int KEY_STEPS = (C::KEY_SIZE + 15) / 16;
  using Scores = float[SCORES];
  using FragmentScoreMod = attention::FragmentScoreMod<typename C::Base>;
  using BlockLoads = typename FragmentScoreMod::BlockLoads;

  // Where there are registers for Q, they spare a third of Q K^T's reads of shared memory.
  static constexpr bool HOLDS_Q = C::CONSUMERS == 2 && !C::VARIES_BY_QUERY && !C::HAS_WIDE_HEADS;
  // Two roundings are left out until a row's maximum is far from zero. That of a mask matters only
  // where the best key has one too. That of a product with its scale matters only where the rounded
  // maximum differs from it by enough to overflow P, which takes scores beyond float16's range.
  static constexpr bool DEFERS_ROUNDING = C::ROUNDS_MASKS || C::HAS_HUGE_SCORES;

  const Out& out;
  const typename C::Problem& problem;
  FragmentScoreMod score_mod;
  const int warp, lane;
  Queries at;
  u32 m = 0, n = 0;  // The next items of q_ring and key_ring.
  u32 label = 0;     // Of item n.
  float unit = 1;    // What the scores have yet to be multiplied by.
  float o[OUTPUTS] = {};
  u32 p[SCORES / 2] = {}, q[KEY_STEPS][4] = {};
  float max[2] = {}, sum[2] = {};  // What exponents are relative to, and this thread's sum of P.

  // Named barrier 1 + g joins warpgroup g, which waits, to the one before it, which only arrives.
  DEVICE void take_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory"); }
  DEVICE void pass_turn() {
    const int next = warp / 4 == C::CONSUMERS - 1 ? 0 : warp / 4 + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

  DEVICE void wait_for_q() {
    C::shared().q_ring.wait(m);
    if (HOLDS_Q) {
      EACH(i, KEY_STEPS) read_fragment(q[i], C::shared().q[m % C::Q_STAGES], 16 * warp, i);
    }
  }

  template <int ADD>
  DEVICE void issue_qk_step(Scores& s, int step) {
    const u64 k = k_major_descriptor(C::shared().k[n % C::STAGES], 0, step);
    if constexpr (HOLDS_Q) {
      wgmma_rs<Element, ADD, true>(s, q[step], k);
    } else {
      wgmma_ss<Element, ADD>(
          s, k_major_descriptor(C::shared().q[m % C::Q_STAGES], warp / 4 * 64, step), k);
    }
  }

  DEVICE void issue_qk(Scores& s) {
    issue_qk_step<0>(s, 0);
    UNROLL for (int step = 1; step < KEY_STEPS; ++step) issue_qk_step<1>(s, step);
  }

  // An instruction takes up to two panels of V.
  template <int FIRST_PANEL = 0>
  DEVICE void issue_pv() {
    constexpr int PANELS = C::VALUE_PANELS - FIRST_PANEL < 2 ? 1 : 2;
    auto& sums = reinterpret_cast<float(&)[32 * PANELS]>(o[32 * FIRST_PANEL]);
    EACH(i, C::BLOCK_N / 16) {
      wgmma_rs<Element, 1, false>(sums, p + 4 * i,
                                  n_major_descriptor(C::shared().v[n % C::STAGES], i, FIRST_PANEL));
    }
    if constexpr (FIRST_PANEL + PANELS < C::VALUE_PANELS) issue_pv<FIRST_PANEL + PANELS>();
  }

  DEVICE void wait_for_item() {
    C::shared().key_ring.wait(n);
    label = __shfl_sync(ALL_LANES, C::shared().label[n % C::STAGES], 0);
  }

  DEVICE bool is_biased() const { return C::HAS_UNCLASSIFIED_TERMS || label >> warp / 4 & 1; }

  DEVICE void start_tile(const Queries& tile) {
    if (C::VARIES_BY_QUERY || C::IS_PACKED)
      score_mod.start_tile(tile, tile.row + 16 * warp + lane / 4);
  }

  // Starts the loads for the terms of item n. They arrive while the tensor cores work.
  DEVICE BlockLoads prefetch_terms() const {
    BlockLoads loads = {};
    if (C::VARIES_BY_QUERY && is_biased()) score_mod.prefetch(loads, label & ~LABEL_FLAGS);
    return loads;
  }

  // Consumes one item of the key ring: S = Q K^T for its block, and O += P V for the block before.
  template <bool QK, bool PV>
  DEVICE void multiply(Scores& s) {
    take_turn();
    if (PV) {
      fence_registers(o);
      fence_registers(p);
    }
    wgmma_fence();
    if (QK) issue_qk(s);
    if (PV) issue_pv();
    wgmma_commit();
    pass_turn();
    wgmma_wait();
    if (QK) fence_registers(s);
    if (PV) fence_registers(o);
    if (QK && !C::VARIES_BY_QUERY && is_biased()) apply_staged_terms(s);
    C::shared().key_ring.release(n++);
  }

  DEVICE void apply_staged_terms(Scores& s) {
    struct alignas(8) Pair {
      typename Logits::Terms of_key[2];
    };
    // This block may be the next tile's first, whose sequence only the score_mod knows yet.
    const int keys_left = problem.keys_of(score_mod.at) - int(label & ~LABEL_FLAGS) - lane % 4 * 2;
    EACH(i, SCORES / 4) {
      const Pair pair = reinterpret_cast<Pair*>(C::shared().terms[n % C::STAGES])[4 * i + lane % 4];
      EACH(j, 4) {
        s[4 * i + j] =
            Logits::unrounded_exponent(s[4 * i + j], pair.of_key[j % 2], 8 * i + j % 2 < keys_left);
      }
    }
    __syncwarp();
  }

  // Most blocks need only a scale, which the FMA before the exponential applies for nothing.
  DEVICE void finish_scores(Scores& s, const BlockLoads& loads) {
    unit = is_biased() || !Logits::IS_LINEAR ? 1 : Logits::SLOPE;
    if (C::VARIES_BY_QUERY && is_biased()) {
      score_mod.apply(s, loads, label & ~LABEL_FLAGS);
    } else if (!Logits::IS_LINEAR && !is_biased()) {
      EACH(i, SCORES) s[i] = Logits::plain_exponent(s[i]);
    }
  }

  DEVICE bool is_max_far() const { return fmaxf(fabsf(max[0]), fabsf(max[1])) > -C::MASKED; }

  DEVICE void round_scores(Scores& s) {
    EACH(i, SCORES) s[i] = Logits::round_mask(fmaf(s[i], unit, 0));
    unit = 1;
  }

  // Sets P = 2^(s * unit - max), and `part` to this thread's share of its two row sums.
  DEVICE void exponentiate(const Scores& s, float (&part)[2]) {
    EACH(i, SCORES / 2) {
      const int r = row_of(2 * i);
      const float a = exp2_fast(fmaf(s[2 * i], unit, -max[r]));
      const float b = exp2_fast(fmaf(s[2 * i + 1], unit, -max[r]));
      part[r] = i < 2 ? a + b : part[r] + a + b;
      p[i] = Element::pack(a, b);
    }
    fence_registers(p);
  }

  // Raises `max` to the row's maximum, and rescales what was summed under the old one.
  template <bool FIRST>
  DEVICE void raise_max(const Scores& s) {
    EACH(r, 2) {
      const float new_max = fmaxf(attention::row_maximum(s, r) * unit, FIRST ? LOWEST : max[r]);
      if (!FIRST) {
        const float rescale = exp2_fast(max[r] - new_max);
        sum[r] *= rescale;
        UNROLL for (int i = 2 * r; i < OUTPUTS; i += 4) {
          o[i] *= rescale;
          o[i + 1] *= rescale;
        }
      }
      max[r] = new_max;
    }
  }

  DEVICE void start_softmax(Scores& s, const BlockLoads& loads) {
    finish_scores(s, loads);
    raise_max<true>(s);
    exponentiate(s, sum);
    if (DEFERS_ROUNDING && in_any_lane(is_max_far())) {
      round_scores(s);
      if (C::ROUNDS_MASKS) raise_max<true>(s);
      exponentiate(s, sum);
    }
  }

  // The online softmax (see attention/flash_mma.cuh), with lazy rescaling. Any reference point
  // gives the same softmax, so a row keeps its old maximum until a block's sum of P nears the limit
  // of float16. That maximum is a logit that the row really had, so its largest P is at least 1.
  // The rows of a warp rescale together, so batch invariance has to rescale at every block.
  DEVICE void online_softmax(Scores& s, const BlockLoads& loads) {
    constexpr int LARGEST_SAFE_SUM = 32768, ALWAYS_RESCALE = -1;
    finish_scores(s, loads);
    float part[2] = {};
    if (!C::BATCH_INVARIANT) exponentiate(s, part);
    const float limit = C::ROUNDS_MASKS && is_max_far() ? ALWAYS_RESCALE : LARGEST_SAFE_SUM;
    if (C::BATCH_INVARIANT || in_any_lane(!(part[0] + part[1] <= limit))) {
      if (DEFERS_ROUNDING && (!C::BATCH_INVARIANT || in_any_lane(is_max_far()))) round_scores(s);
      raise_max<false>(s);
      exponentiate(s, part);
    }
    sum[0] += part[0];
    sum[1] += part[1];
  }

  // Normalises this warp's 16 rows, stores them and clears O.
  DEVICE void store() {
    float total[2], factor[2];
    EACH(r, 2) {
      total[r] = attention::quad_sum(sum[r]);
      factor[r] = Logits::normaliser(total[r]);
    }
    EACH(part, C::VALUE_PANELS / C::OUT_PANELS) {
      tma_store_wait();
      EACH(own, 4 * C::OUT_PANELS) {
        const int step = 4 * C::OUT_PANELS * part + own;
        if (16 * step >= C::VALUE_SIZE) break;
        u32 fragment[4];
        EACH(i, 4) {
          const float* pair = o + 8 * step + 2 * i;
          fragment[i] = Element::pack(pair[0] * factor[i % 2], pair[1] * factor[i % 2]);
        }
        write_fragment(C::shared().out[warp], own, fragment);
      }
      if (C::ZERO_NAN_ROWS && in_any_lane(Logits::is_erased(total[0] + total[1])))
        erase_rows(total);
      if constexpr (C::IS_PACKED) {
        const auto box = C::Problem::packed_box(at, at.row + 16 * warp);
        store_tile(C::shared().out[warp], out, 64 * C::OUT_PANELS * part, box.row, at.head,
                   box.end);
      } else if constexpr (is_same<Out, TensorMap>) {
        store_tile(C::shared().out[warp], out, 64 * C::OUT_PANELS * part, at.row + 16 * warp,
                   at.head, at.batch);
      } else {
        run_epilogue();
      }
    }
    EACH(i, OUTPUTS) o[i] = 0;
  }

  // A quad of lanes overwrites each of its rows that was NaN.
  DEVICE void erase_rows(const float (&total)[2]) const {
    __syncwarp();
    EACH(r, 2) {
      if (!Logits::is_erased(total[r])) continue;
      EACH(i, 2 * C::OUT_PANELS) {
        C::shared().out[warp].panel[i / 2][8 * r + lane / 4][i % 2 * 4 + lane % 4] = {};
      }
    }
  }

  DEVICE void run_epilogue() const {
    using Fragment = attention::OutputFragment<Element>;
    constexpr u32 PER_ROW = C::VALUE_SIZE / Fragment::V;
    static_assert(C::OUT_PANELS == C::VALUE_PANELS);
    __syncwarp();
    NO_UNROLL for (u32 i = lane; i < 16 * PER_ROW; i += 32) {
      const u32 row = i / PER_ROW;
      const u32 vector = i % PER_ROW;
      const int query = at.row + 16 * warp + row;
      if (query >= problem.queries) break;
      const uint4& words = C::shared().out[warp].panel[vector / 8][row][(vector ^ row) % 8];
      out(Fragment{reinterpret_cast<const Element*>(&words),
                   i64(at.batch) * problem.queries + query, at.head * PER_ROW + vector});
    }
    __syncwarp();
  }

  DEVICE void run() {
    if (warp / 4 == C::CONSUMERS - 1) pass_turn();
    const TileScheduler<C> tiles = {problem};
    Scores s;
    start_tile(tiles[tiles.first()]);
    wait_for_q();
    wait_for_item();
    BlockLoads first_loads = prefetch_terms();
    multiply<true, false>(s);
    for (u32 t = tiles.first();;) {
      at = tiles[t];
      start_softmax(s, first_loads);
      NO_UNROLL for (wait_for_item(); label & CONTINUES; wait_for_item()) {
        const BlockLoads loads = prefetch_terms();
        multiply<true, true>(s);
        online_softmax(s, loads);
      }
      C::shared().q_ring.release(m++);
      t = tiles.after(t);
      if (t >= tiles.count()) break;
      start_tile(tiles[t]);
      first_loads = prefetch_terms();
      // The tile's last P V goes out with the next tile's first Q K^T, so the pipeline never
      // drains.
      wait_for_q();
      multiply<true, true>(s);
      store();
    }
    multiply<false, true>(s);
    store();
    tma_store_wait();  // Shared memory must outlive the copy.
  }
};

template <class Config>
struct Kernel {
  using C = Traits<Config>;
  using Fragment = attention::OutputFragment<typename C::Element>;
  static constexpr int THREADS = C::THREADS;

  // The maps have the axes (element, row, head, batch), or those of Problem::packed_box(). `out` is
  // such a map, or an epilogue. The grid has at most one CTA for each tile that there can be.
  template <class Out>
  DEVICE static void run(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Out& out,
                         const Problem<Config>& problem, const typename C::ScoreMod& mod) {
    constexpr int CONSUMER_WARPS = 4 * C::CONSUMERS;
    const int warp = warp_index();
    if (threadIdx.x == 0) {
      C::shared().q_ring.init(1, CONSUMER_WARPS);
      C::shared().key_ring.init(2, CONSUMER_WARPS);
    }
    if (threadIdx.x == 32) {
      q.prefetch();
      k.prefetch();
      v.prefetch();
    }
    if constexpr (is_same<Out, TensorMap>) {
      if (threadIdx.x == 32) out.prefetch();
    }
    fence_async_proxy();
    __syncthreads();
    await_previous_kernel();
    if (C::IS_PACKED && blockIdx.x >= TileScheduler<C>{problem}.count()) return;
    if (warp >= CONSUMER_WARPS) {
      give_up_registers<C::PRODUCER_REGISTERS>();
      if (warp == CONSUMER_WARPS) Producers<C>::load_matrices(q, k, v, problem);
      if (warp == CONSUMER_WARPS + 1) Producers<C>::write_labels(mod, problem);
    } else {
      take_registers<C::CONSUMER_REGISTERS>();
      Consumer<C, Out>{out, problem, {mod, problem, threadIdx.x % 4}, warp, int(threadIdx.x % 32)}
          .run();
    }
  }
};

}  // namespace flash_wgmma
