// Applies a score_mod to the fragment of a block's scores that a thread holds in its accumulators.
//
// Where the terms vary by query, their loads are prefetched: they start before Q K^T, and nothing
// reads them until it has ended. Such a ScoreMod has, beyond what attention/score_mod.cuh lists:
//
//   TileLoads, load_for_tile()      What is the same for every block of keys.
//   BlockLoads, load_for_block()    The rest.
//   for_each_score()                Computes each score's terms from those.
//
// They are generated for blocks of Config::BLOCK_N keys.
#pragma once

#include <attention/logits.cuh>

namespace attention {

template <class C>
struct FragmentScoreMod {
  using ScoreMod = typename C::ScoreMod;
  using Logits = attention::Logits<C>;
  using Terms = typename Logits::Terms;
  using BlockLoads = typename ScoreMod::BlockLoads;
  static constexpr int SCORES = C::BLOCK_N / 2;
  // A block starts at a multiple of this.
  static constexpr int ALIGNMENT = C::BLOCK_N < MASK_BLOCK ? C::BLOCK_N : MASK_BLOCK;

  const ScoreMod& mod;
  const Problem<C>& problem;
  u32 lane;  // In its quad.
  Queries at = {};
  typename ScoreMod::TileLoads tile = {};

  DEVICE int key_of(int first_key, int score) const {
    return first_key + 2 * lane + score / 4 * 8 + score % 2;
  }

  DEVICE u32 query(int r) const { return op::min<u32>(at.row + 8 * r, problem.queries_of(at) - 1); }

  DEVICE ScoreFragment fragment(int first_key) const {
    return {at.batch, at.head, {query(0), query(1)}, u32(first_key) / ALIGNMENT, lane};
  }

  // `upper_row` is the first of this thread's two rows.
  DEVICE void start_tile(const Queries& queries, int upper_row) {
    at = queries;
    at.row = upper_row;
    if constexpr (ScoreMod::VARIES_BY_QUERY) mod.load_for_tile(fragment(0), tile);
  }

  DEVICE void prefetch(BlockLoads& block, int first_key) const {
    if constexpr (ScoreMod::VARIES_BY_QUERY) mod.load_for_block(fragment(first_key), tile, block);
  }

  // Turns products into unrounded exponents.
  DEVICE void apply(float (&s)[SCORES], const BlockLoads& block, int first_key) const {
    if constexpr (ScoreMod::VARIES_BY_QUERY) {
      mod.for_each_score(fragment(first_key), tile, block, [&](int i, const Terms& terms) {
        s[i] = Logits::unrounded_exponent(s[i], Logits::converted(terms), true);
      });
      if (first_key + C::BLOCK_N <= problem.keys_of(at)) return;
      EACH(i, SCORES) s[i] = key_of(first_key, i) < problem.keys_of(at) ? s[i] : -infinity();
    } else {
      EACH(i, SCORES) {
        const int key = key_of(first_key, i);
        const Terms terms = Logits::terms_at(mod, problem, at, 0, key);
        s[i] = Logits::unrounded_exponent(s[i], terms, key < problem.keys_of(at));
      }
    }
  }
};

}  // namespace attention
