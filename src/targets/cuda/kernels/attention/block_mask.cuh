// Makes the block mask of a score_mod, for block-sparse attention: a code for each block of 64 by
// 64 scores. attention/score_mod.cuh has the codes, and passes/hidden_keys.h the rule.
//
// A CTA takes 64 queries, and a share of their keys. It first finds each query's best logit for a
// score of zero, and then compares each key with that. With the `offsets` of packed sequences, it
// looks only at the queries and keys that a sequence has.
//
// The Config has:
//   ScoreMod, THREADS, SMALLEST_HIDING_GAP
//   IS_RELATIVE    Whether a finite mask can hide a key. That needs whole rows, and so one share.
#pragma once

#include <attention/score_mod.cuh>
#include <common/reduce.cuh>

namespace block_mask {

DEVICE u32 join_codes(u32 a, u32 b) { return a | b; }

template <class C>
struct Kernel {
  using ScoreMod = typename C::ScoreMod;
  static constexpr int THREADS = C::THREADS;
  // The codes of BLOCKS blocks fill a word. Only a relative mask needs the bit PROMINENT.
  static constexpr int CODE_BITS = C::IS_RELATIVE ? 4 : 2, BLOCKS = 32 / CODE_BITS;

  // Each group of LANES threads takes ROWS queries.
  template <int LANES, int ROWS>
  DEVICE static void classify(u8* codes, const i64* offsets, int heads, int queries, int keys,
                              u32 shares, float certain_gap, const ScoreMod& mod) {
    const u32 line = block_index() / shares;
    const u32 mask_rows = u32(queries + MASK_BLOCK - 1) / MASK_BLOCK;
    const u32 mask_columns = u32(keys + MASK_BLOCK - 1) / MASK_BLOCK;
    const int batch = line / mask_rows / heads;
    const int head = line / mask_rows % heads;
    const auto group = ThreadGroup<THREADS, LANES, 1>::in_block(0);
    const auto terms_at = [&](int r, int key) {
      const u32 query = line % mask_rows * MASK_BLOCK + group.row * ROWS + r;
      return mod.terms(batch, head, op::min<u32>(query, queries - 1), key);
    };
    await_previous_kernel();
    if (offsets) {
      keys = int(offsets[batch + 1] - offsets[batch]);
      queries = op::min(queries, keys);
    }

    Fold<float, op::max<float>> best[ROWS];
    EACH(r, ROWS) best[r].value = -infinity();
    if (C::IS_RELATIVE) {
      for (int key = group.rank; key < keys; key += LANES) {
        EACH(r, ROWS) best[r].value = fmaxf(best[r].value, ScoreMod::apply(0, terms_at(r, key)));
      }
      EACH(r, ROWS) group.all_reduce(best[r]);
    }

    NO_UNROLL for (u32 first = block_index() % shares * BLOCKS; first < mask_columns;
                   first += shares * BLOCKS) {
      Fold<u32, join_codes> word = {0};
      for (int key = MASK_BLOCK * first + group.rank;
           key < op::min<int>(MASK_BLOCK * (first + BLOCKS), keys); key += LANES) {
        bool is_visible = false, is_biased = false, is_prominent = false;
        EACH(r, ROWS) {
          const auto terms = terms_at(r, key);
          const float logit = ScoreMod::apply(0, terms);
          const auto is_within = [&](float gap) {
            return logit != -infinity() && !(C::IS_RELATIVE && logit < best[r].value - gap);
          };
          is_visible |= is_within(certain_gap);
          is_prominent |= is_within(C::SMALLEST_HIDING_GAP);
          EACH(i, ScoreMod::TERMS) is_biased |= terms.at[i] != 0;
        }
        const u32 code = VISIBLE * is_visible + BIASED * is_biased +
                         PROMINENT * (C::IS_RELATIVE && is_prominent);
        word.value |= code << CODE_BITS * (key / MASK_BLOCK - first);
      }
      ThreadGroup<THREADS, THREADS, 1>::in_block(0).all_reduce(word);
      const u32 column = first + thread_index();
      if (thread_index() < BLOCKS && column < mask_columns) {
        codes[u64(line) * mask_columns + column] =
            word.value >> CODE_BITS * thread_index() & ((1 << CODE_BITS) - 1);
      }
    }
  }

  DEVICE static void run(u8* codes, const i64* offsets, int heads, int queries, int keys,
                         u32 shares, float certain_gap, const ScoreMod& mod) {
    if (ScoreMod::VARIES_BY_QUERY && queries > 1) {
      classify<32, MASK_BLOCK / (THREADS / 32)>(codes, offsets, heads, queries, keys, shares,
                                                certain_gap, mod);
    } else {
      classify<THREADS, 1>(codes, offsets, heads, queries, keys, shares, certain_gap, mod);
    }
  }
};

}  // namespace block_mask
