// Chooses a token from each row of logits, as ir/sampling.h describes. A CTA takes a row.
//
// The vocabulary is not sorted. Top-k, top-p and the draw each ask for the token at which the
// running count or weight of the ranking reaches some number, and bisection finds that. A thread
// keeps the two best of its own tokens in registers, and reads its others only while the threshold
// lies below both. Few tokens are likely, so most threads never do.
//
// The Config has Element, THREADS, VOCABULARY, FULL_WEIGHT and VANISHING_GAP.
#pragma once

#include <common/reduce.cuh>

namespace sample {

struct LogitEdit {
  i32 token;
  float bias;
  i32 is_penalised;
};

struct SampledRow {
  float temperature;
  i32 top_k;
  float top_p, widest_gap, uniform, penalty;
  i32 unseen, first_edit, edits, bans_unedited;
};

constexpr u32 SIGN = 1U << 31;

// The least key of this score. A key holds a score and its token, and is greater for a token that
// ranks earlier.
DEVICE u64 least_key(float score) {
  const u32 bits = score == 0 ? 0 : bit_cast<u32>(score);
  return u64(op::is_nan(score) ? ~0U : bits & SIGN ? ~bits : bits | SIGN) << 32;
}

DEVICE u64 key_of(float score, int token) { return least_key(score) | ~u32(token); }
DEVICE int token_of(u64 key) { return int(~u32(key)); }

DEVICE float score_of(u64 key) {
  const u32 ordered = key >> 32;
  return bit_cast<float>(ordered & SIGN ? ordered ^ SIGN : ~ordered);
}

// Above `low`, and at most `high`. It halves the scores between them, or else the tokens.
DEVICE u64 between(u64 low, u64 high) {
  const u64 middle = least_key(score_of(low) / 2 + score_of(high) / 2);
  return middle > low && middle <= high ? middle : high - (high - low) / 2;
}

// What lies on either side of a threshold.
struct Tally {
  u64 amount = 0;  // The count or the weight of the keys from the threshold up.
  u64 least_above = ~u64(0), greatest_below = 0;

  DEVICE void merge(const Tally& other) {
    amount += other.amount;
    least_above = op::min(least_above, other.least_above);
    greatest_below = op::max(greatest_below, other.greatest_below);
  }
};

template <class C>
struct Kernel {
  using Element = typename C::Element;
  static constexpr int THREADS = C::THREADS, VOCABULARY = C::VOCABULARY;

  struct Problem {
    const Element* logits;
    const i32 *words, *earlier_tokens;
    i32* tokens;
    void* edited;  // Room for each row's scores.
  };

  // Calls `visit(score, token)` for this thread's tokens, with several loads in flight.
  template <class Score, class Visit>
  DEVICE static void for_own_tokens(const Score* scores, const Visit& visit) {
    constexpr int LOADS = 8;
    NO_UNROLL for (int first = thread_index(); first < VOCABULARY; first += LOADS * THREADS) {
      Score loaded[LOADS];
      EACH(i, LOADS) {
        loaded[i] = load(scores, first + i * THREADS, first + i * THREADS < VOCABULARY);
      }
      EACH(i, LOADS) {
        if (first + i * THREADS < VOCABULARY) visit(float(loaded[i]), first + i * THREADS);
      }
    }
  }

  DEVICE static Tally of_block(Tally own) {
    ThreadGroup<THREADS, THREADS, 1>::in_block(0).all_reduce(own);
    return own;
  }

  template <class Score>
  struct Ranking {
    const Score* scores;
    float temperature;
    u64 own_best = 0, own_second = 0, best = 0;

    DEVICE void find_best() {
      for_own_tokens(scores, [&](float score, int token) {
        const u64 key = key_of(score, token);
        own_second = op::max(own_second, op::min(own_best, key));
        own_best = op::max(own_best, key);
      });
      best = of_block({0, 0, own_best}).greatest_below;
    }

    DEVICE Tally tally(u64 threshold, bool counts) const {
      Tally own;
      const auto add = [&](u64 key) {
        if (key < threshold) {
          own.greatest_below = op::max(own.greatest_below, key);
          return;
        }
        const float gap = score_of(key) - score_of(best);
        own.amount += counts ? 1 : u64(op::exp(gap / temperature) * C::FULL_WEIGHT);
        own.least_above = op::min(own.least_above, key);
      };
      if (own_second < threshold) {
        add(own_best);
        add(own_second);
      } else {
        for_own_tokens(scores, [&](float score, int token) { add(key_of(score, token)); });
      }
      return of_block(own);
    }

    // The greatest threshold at which the amount is at least `wanted`, or else `low`.
    DEVICE u64 reach(u64 wanted, bool counts, u64 low) const {
      u64 high = best;
      if (wanted <= (counts ? 1 : u64(C::FULL_WEIGHT))) return high;
      while (low < high) {
        const Tally found = tally(between(low, high), counts);
        if (found.amount >= wanted) {
          low = found.least_above;
        } else {
          high = found.greatest_below;
        }
      }
      return low;
    }

    // The key at which the weights reach this share of those from `low` up.
    DEVICE u64 reach_share(float share, u64 low) const {
      const Tally kept = tally(low, false);
      const u64 wanted = u64(::ceil(double(kept.amount) * share));
      return reach(op::min(wanted, kept.amount), false, kept.least_above);
    }
  };

  template <class Score>
  DEVICE static int choose(const Score* scores, const SampledRow& row) {
    Ranking<Score> ranking = {scores, row.temperature};
    ranking.find_best();
    const float best = score_of(ranking.best);
    if (row.temperature == 0 || !(op::abs(best) < infinity())) return token_of(ranking.best);
    u64 low = least_key(best - C::VANISHING_GAP * row.temperature);
    if (row.top_k < VOCABULARY) low = ranking.reach(row.top_k, true, low);
    if (row.top_p < 1) low = ranking.reach_share(row.top_p, low);
    low = op::max(low, least_key(best - row.widest_gap));
    return token_of(ranking.reach_share(row.uniform, low));
  }

  DEVICE static void edit_logits(const Problem& p, const SampledRow& row, const Element* logits,
                                 float* scores) {
    const int unseen = row.unseen < 0 ? -1 : p.earlier_tokens[row.unseen];
    const auto penalised = [&](float x) { return x < 0 ? x * row.penalty : x / row.penalty; };
    for_own_tokens(logits, [&](float logit, int token) {
      scores[token] = row.bans_unedited ? -infinity() : token == unseen ? penalised(logit) : logit;
    });
    block_barrier();
    const auto* edits = reinterpret_cast<const LogitEdit*>(p.words + row.first_edit);
    for (int i = thread_index(); i < row.edits; i += THREADS) {
      const LogitEdit edit = edits[i];
      const float biased = float(logits[edit.token]) + edit.bias;
      scores[edit.token] = op::abs(edit.bias) == infinity()            ? op::min(edit.bias, 0.F)
                           : edit.is_penalised || edit.token == unseen ? penalised(biased)
                                                                       : biased;
    }
    block_barrier();
  }

  DEVICE static void choose_tokens(const Problem& p) {
    await_previous_kernel();
    const SampledRow row = reinterpret_cast<const SampledRow*>(p.words)[block_index()];
    const i64 start = i64(block_index()) * VOCABULARY;
    float* scores = static_cast<float*>(p.edited) + start;
    const bool is_edited = row.edits > 0 || row.unseen >= 0 || row.bans_unedited;
    if (is_edited) edit_logits(p, row, p.logits + start, scores);
    const int token = is_edited ? choose<float>(scores, row) : choose(p.logits + start, row);
    if (thread_index() == 0) p.tokens[block_index()] = token;
  }
};

}  // namespace sample
