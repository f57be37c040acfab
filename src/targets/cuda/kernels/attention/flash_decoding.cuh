// Flash-Decoding (Dao et al., 2023): split-KV attention for the one query of a decoding step. It is
// bound by the latency of reading the KV cache.
//
// A cluster takes that query for the heads of one GQA group, so each key is read once for them all.
// The warps of all its CTAs take turns at 16 keys, which go from memory straight to mma.sync.
//
//   every warp      online softmax over its own keys; writes its Partials to shared memory
//   barrier
//   every CTA       merges its warps' Partials; sends the result to the cluster's last CTA (DSMEM)
//   cluster barrier
//   the last CTA    merges the CTAs' Partials, normalises, and stores
//
// With one split there is no cluster, and each CTA stores its own result.
//
// The Config has what attention/problem.cuh lists, or for run_paged() attention/pages.cuh, and:
//   HEADS           Of a cluster.
//   WARPS, SPLITS   The warps of a CTA, and the CTAs of a cluster.
//   HEADS_FIRST     Whether the result is [B, H, S, D] and not [B, S, H, D].
#pragma once

#include <attention/flash_decoding_layout.h>

#include <arch/cluster.cuh>
#include <arch/mma_sync.cuh>
#include <arch/packed_math.cuh>
#include <attention/logits.cuh>
#include <attention/pages.cuh>

namespace flash_decoding {

using attention::LOWEST, attention::Queries;

using Eight = Vector<u32, 4>;

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Logits = attention::Logits<C>;
  using Partial = attention::Partial<C>;
  using Problem = attention::Problem<C>;
  using Strided = attention::Strided<C>;

  static constexpr int THREADS = 32 * C::WARPS;
  static constexpr int KEYS_PER_ROUND = 16 * C::WARPS * C::SPLITS;
  // A lane loads eight elements at a time. Four lanes share a key, and eight share a value.
  static constexpr int KEY_RUNS = (C::KEY_SIZE + 31) / 32, VALUE_RUNS = (C::VALUE_SIZE + 63) / 64;
  static_assert(is_narrow<Element> && C::KEY_SIZE % 8 == 0 && C::VALUE_SIZE % 8 == 0);
  static_assert(C::HEADS <= 8, "a head is one of the upper eight rows of an instruction");

  static constexpr shared_layout::FlashDecoding LAYOUT = {C::HEADS, C::WARPS, C::SPLITS,
                                                          C::VALUE_SIZE};
  static_assert(sizeof(Partial) == LAYOUT.partial_bytes);
  DEVICE static auto& of_warps(int head) {
    return dynamic_shared<Partial[C::WARPS]>(LAYOUT.of_warps)[head];
  }
  DEVICE static auto& of_ctas(int head) {
    return dynamic_shared<Partial[C::SPLITS]>(LAYOUT.of_ctas)[head];
  }

  DEVICE static Eight eight_at(const Element* row, int column, bool exists) {
    return load(reinterpret_cast<const Eight*>(row + column), 0, exists);
  }

  DEVICE static void multiply_upper_rows(float (&d)[2], u32 a0, u32 a1, u32 b0, u32 b1) {
    float whole[4] = {d[0], d[1]};
    mma_sync<Element>(whole, {a0, 0, a1, 0}, b0, b1);
    d[0] = whole[0];
    d[1] = whole[1];
  }

  // A quad of lanes has a head. The order of a dot product's terms does not matter, so a lane takes
  // whichever columns it can load at once.
  struct Warp {
    const Problem& problem;
    Queries at;
    const Element *keys, *values;
    i64 key_pitch, value_pitch;
    int quad, lane;  // The lane is in the quad.
    Eight query[KEY_RUNS];
    float max = LOWEST, total = 0, sums[VALUE_RUNS][8][2] = {};

    // Whether any head of the cluster can.
    DEVICE bool sees(int key) const {
      u32 code = problem.code(at, at.row, key);
      if (C::HEADS > 1 && problem.mask_heads > 1) {
        EACH(i, 3) code |= shuffled(code, 4 << i);
      }
      return code & VISIBLE;
    }

    // Half of the lanes take a key each, and half a value.
    DEVICE void prefetch(int first) const {
      const int key = first + 4 * (quad % 4) + lane;
      if (key >= problem.keys) return;
      EACH(i, (C::KEY_SIZE + 63) / 64) {
        if (quad < 4) prefetch_l2(keys + key * key_pitch + 64 * i);
      }
      EACH(i, VALUE_RUNS) {
        if (quad >= 4) prefetch_l2(values + key * value_pitch + 64 * i);
      }
    }

    // Takes in the 16 keys from `first` on.
    DEVICE void attend(int first, const typename C::ScoreMod& mod) {
      Eight k[2][KEY_RUNS], v[4][VALUE_RUNS];
      float s[2][2] = {};
      typename Logits::Terms terms[2][2];
      EACH(n, 2) {
        EACH(i, KEY_RUNS) {
          const int key = first + 8 * n + quad;
          const int column = 32 * i + 8 * lane;
          k[n][i] =
              eight_at(keys + key * key_pitch, column, key < problem.keys && column < C::KEY_SIZE);
        }
      }
      EACH(n, 4) {
        const int key = first + n / 2 * 8 + 2 * lane + n % 2;
        terms[n / 2][n % 2] = Logits::terms_at(mod, problem, at, at.row, key);
        EACH(i, VALUE_RUNS) {
          const int column = 64 * i + 8 * quad;
          v[n][i] = eight_at(values + key * value_pitch, column,
                             key < problem.keys && column < C::VALUE_SIZE);
        }
      }
      EACH(i, KEY_RUNS) {
        EACH(j, 2) {
          EACH(n, 2) {
            multiply_upper_rows(s[n], query[i].elements[2 * j], query[i].elements[2 * j + 1],
                                k[n][i].elements[2 * j], k[n][i].elements[2 * j + 1]);
          }
        }
      }

      // The online softmax; see attention/flash_mma.cuh.
      float new_max = max;
      EACH(n, 2) {
        EACH(j, 2) {
          const bool exists = first + 8 * n + 2 * lane + j < problem.keys;
          s[n][j] = Logits::exponent(s[n][j], terms[n][j], exists);
          new_max = fmaxf(new_max, s[n][j]);
        }
      }
      EACH(i, 2) new_max = fmaxf(new_max, shuffled(new_max, 1 << i));
      const float rescale = exp2_fast(max - new_max);
      max = new_max;
      total *= rescale;
      EACH(n, 2) {
        EACH(j, 2) {
          s[n][j] = exp2_fast(s[n][j] - max);
          total += s[n][j];
        }
      }

      // The B operand wants two keys' elements of one column in a word, so V is transposed by prmt.
      constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
      EACH(i, VALUE_RUNS) {
        EACH(e, 8) {
          const auto of_keys = [&](int n) {
            return permute_bytes(v[n][i].elements[e / 2], v[n + 1][i].elements[e / 2],
                                 e % 2 == 0 ? LOW_HALVES : HIGH_HALVES);
          };
          EACH(j, 2) sums[i][e][j] *= rescale;
          multiply_upper_rows(sums[i][e], Element::pack(s[0][0], s[0][1]),
                              Element::pack(s[1][0], s[1][1]), of_keys(0), of_keys(2));
        }
      }
    }

    DEVICE void load_query(const Strided& q) {
      const Element* row = q.base + at.batch * q.batch + at.head * q.head + at.row * q.row;
      EACH(i, KEY_RUNS) {
        const int column = 32 * i + 8 * lane;
        query[i] = eight_at(row, column, column < C::KEY_SIZE);
      }
    }

    DEVICE void reset() {
      max = LOWEST;
      total = 0;
      EACH(i, VALUE_RUNS) {
        EACH(e, 16) sums[i][e % 8][e / 8] = 0;
      }
    }

    DEVICE void write_partial() const {
      const float whole = attention::quad_sum(total);
      if (quad >= C::HEADS) return;
      Partial& own = of_warps(quad)[thread_index() / 32];
      if (lane == 0) {
        own.max = max;
        own.total = whole;
      }
      EACH(i, VALUE_RUNS) {
        EACH(e, 16) {
          const int column = 64 * i + 16 * lane + e;
          if (column < C::VALUE_SIZE) own.sums[column] = sums[i][e % 8][e / 8];
        }
      }
    }
  };

  // One column of several Partials, rescaled to their common maximum and added.
  struct Merged {
    float max = LOWEST, total = 0, sum = 0;

    template <int N>
    DEVICE Merged(const Partial (&parts)[N], int column) {
      EACH(i, N) max = fmaxf(max, parts[i].max);
      EACH(i, N) {
        const float weight = exp2_fast(parts[i].max - max);
        total += weight * parts[i].total;
        sum += weight * parts[i].sums[column];
      }
    }
  };

  template <class Visit>
  DEVICE static void for_each_column(const Visit& visit) {
    EACH(k, (C::HEADS * C::VALUE_SIZE + THREADS - 1) / THREADS) {
      const int i = int(thread_index()) + k * THREADS;
      if (i < C::HEADS * C::VALUE_SIZE) visit(i / C::VALUE_SIZE, i % C::VALUE_SIZE);
    }
  }

  // Merges what the warps have found, and stores each head in the row that `row_of(head)` gives.
  template <class RowOf>
  DEVICE static void finish(const Warp& warp, u32 split, Element* out, const RowOf& row_of) {
    const auto store_column = [&](const Merged& merged, int head, int column) {
      store(out, row_of(head) * C::VALUE_SIZE + column,
            Logits::normalised(merged.sum, merged.total), true);
    };
    warp.write_partial();
    block_barrier();
    if constexpr (C::SPLITS == 1) {
      for_each_column(
          [&](int head, int column) { store_column({of_warps(head), column}, head, column); });
    } else {
      for_each_column([&](int head, int column) {
        const Merged merged(of_warps(head), column);
        Partial& sent = in_cta(C::SPLITS - 1, of_ctas(head)[split]);
        sent.sums[column] = merged.sum;
        if (column == 0) {
          sent.max = merged.max;
          sent.total = merged.total;
        }
      });
      cluster_sync();
      if (split != C::SPLITS - 1) return;
      for_each_column(
          [&](int head, int column) { store_column({of_ctas(head), column}, head, column); });
    }
  }

  DEVICE static void run(const Strided& q, const Strided& k, const Strided& v, Element* out,
                         const Problem& problem, const typename C::ScoreMod& mod) {
    const u32 split = block_index() % C::SPLITS;
    const u32 cluster = block_index() / C::SPLITS;
    const u32 clusters_per_token = u32(problem.heads) / C::HEADS;
    const u32 token = cluster / clusters_per_token;
    const Queries first = {int(token / problem.queries),
                           int(cluster % clusters_per_token * C::HEADS),
                           int(token % problem.queries)};
    const int group = u32(first.head) / problem.heads_per_group;
    const int quad = thread_index() % 32 / 4;
    Warp warp = {problem,
                 {first.batch, first.head + quad % C::HEADS, first.row},
                 k.base + first.batch * k.batch + group * k.head,
                 v.base + first.batch * v.batch + group * v.head,
                 k.row,
                 v.row,
                 quad,
                 int(thread_index() % 4)};
    const int start = 16 * int(thread_index() / 32 * C::SPLITS + split);

    // The block mask may not be written yet, but here it only decides what is prefetched.
    EACH(i, 2) {
      if (warp.sees(start + i * KEYS_PER_ROUND)) warp.prefetch(start + i * KEYS_PER_ROUND);
    }
    // A CTA's shared memory may be written only once that CTA has started.
    if constexpr (C::SPLITS > 1) cluster_sync();
    await_previous_kernel();
    warp.load_query(q);
    // The first keys are loaded without waiting for their code, and forgotten if they are hidden.
    bool is_seen = warp.sees(start);
    NO_UNROLL for (int key = start; key < problem.keys; key += KEYS_PER_ROUND) {
      const bool is_next_seen = warp.sees(key + KEYS_PER_ROUND);
      if (key == start || is_seen) warp.attend(key, mod);
      if (key == start && !is_seen) warp.reset();
      is_seen = is_next_seen;
    }
    finish(warp, split, out, [&](int head) {
      return problem.row_of_result(C::HEADS_FIRST, {first.batch, first.head + head}, first.row);
    });
  }

  // The same for packed tokens whose keys lie in pages. A warp's 16 keys are in one page.
  DEVICE static void run_paged(const Strided& q, const Strided& k, const Strided& v, Element* out,
                               const attention::Pages<C>& pages, const typename C::ScoreMod& mod) {
    constexpr u32 CLUSTERS_PER_TOKEN = C::ALL_HEADS / C::HEADS;
    const u32 split = block_index() % C::SPLITS;
    const int token = block_index() / C::SPLITS / CLUSTERS_PER_TOKEN;
    const int first_head = block_index() / C::SPLITS % CLUSTERS_PER_TOKEN * C::HEADS;
    const int quad = thread_index() % 32 / 4;
    if (!C::TABLES_ARE_INPUTS) await_previous_kernel();
    const Problem problem = {1, C::ALL_HEADS, C::GROUP, 1, pages.end.at(token)};
    const int own_run = pages.run_of.at(token);
    Warp warp = {problem, {token, first_head + quad % C::HEADS, 0},
                 nullptr, nullptr,
                 k.row,   v.row,
                 quad,    int(thread_index() % 4)};
    const int start =
        pages.first_key(token) / 16 * 16 + 16 * int(thread_index() / 32 * C::SPLITS + split);
    const auto page_of = [&](int key) {
      return key < problem.keys ? pages.page_of(own_run, key) : 0;
    };
    // The warp counts keys from the start of their sequence, so its pointers lie that far back.
    const auto turn_to = [&](int page, int key) {
      warp.keys = pages.entry(k, page, first_head / C::GROUP, key) - key * k.row;
      warp.values = pages.entry(v, page, first_head / C::GROUP, key) - key * v.row;
    };

    int page = page_of(start);
    EACH(i, 2) {
      const int key = start + i * KEYS_PER_ROUND;
      turn_to(i == 0 ? page : page_of(key), key);
      warp.prefetch(key);
    }
    if constexpr (C::SPLITS > 1) cluster_sync();
    if (C::TABLES_ARE_INPUTS) await_previous_kernel();
    warp.load_query(q);
    NO_UNROLL for (int key = start; key < problem.keys; key += KEYS_PER_ROUND) {
      turn_to(page, key);
      page = page_of(key + KEYS_PER_ROUND);
      warp.attend(key, mod);
    }
    finish(warp, split, out,
           [&](int head) { return i64(token) * C::ALL_HEADS + first_head + head; });
  }
};

}  // namespace flash_decoding
