#include "ir/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/algorithm.h"

namespace kiln {
namespace {

/// A score and its token as one number, which is greater for a token that ranks earlier.
uint64_t ranking_key(float score, size_t token) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.F);  // Minus zero becomes zero.
  const uint32_t sign = 1U << 31, ordered = std::isnan(score) ? ~0U
                                            : bits & sign     ? ~bits
                                                              : bits | sign;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(token);
}

int32_t token_of_key(uint64_t key) { return static_cast<int32_t>(~key); }

int32_t likeliest_token(std::span<const float> scores) {
  size_t best = 0;
  float highest = -HUGE_VALF;
  for (size_t token = 0; token < scores.size(); ++token) {
    if (scores[token] <= highest) continue;
    best = token;
    highest = scores[token];
    if (std::isnan(highest)) break;
  }
  return static_cast<int32_t>(best);
}

/// The candidates of a row, ranked only as far as they are looked at.
class Ranking {
 public:
  /// The best score must be finite.
  Ranking(std::span<const float> scores, const SampledRow& row, float best)
      : scores_(scores), temperature_(row.temperature), best_(best) {
    for (size_t token = 0; token < scores.size(); ++token) {
      if (scores[token] >= best - kVanishingGap * temperature_)
        heap_.push_back(ranking_key(scores[token], token));
    }
    if (row.top_k < std::ssize(heap_)) {
      std::ranges::nth_element(heap_, heap_.begin() + row.top_k, std::greater());
      heap_.resize(row.top_k);
    }
    uint64_t within_gap = 0;
    for (const uint64_t key : heap_) {
      const uint64_t weight = weight_of(token_of_key(key));
      kept_weight_ += weight;
      if (scores[token_of_key(key)] >= best - row.widest_gap) within_gap += weight;
    }
    std::ranges::make_heap(heap_);
    if (row.top_p < 1) {
      const size_t last = reach(row.top_p);
      kept_weight_ = sums_[last];
    }
    kept_weight_ = std::min(kept_weight_, within_gap);
  }

  /// The rank at which the weights first add up to this share of those that are kept.
  size_t reach(float share) {
    const auto wanted = std::clamp<uint64_t>(
        static_cast<uint64_t>(std::ceil(static_cast<double>(kept_weight_) * share)), 1,
        kept_weight_);
    while (sums_.empty() || sums_.back() < wanted) {
      std::ranges::pop_heap(heap_);
      tokens_.push_back(token_of_key(heap_.back()));
      heap_.pop_back();
      sums_.push_back((sums_.empty() ? 0 : sums_.back()) + weight_of(tokens_.back()));
    }
    return std::ranges::lower_bound(sums_, wanted) - sums_.begin();
  }

  const std::vector<int32_t>& tokens() const { return tokens_; }

 private:
  uint64_t weight_of(int32_t token) const {
    return static_cast<uint64_t>(std::exp((scores_[token] - best_) / temperature_) * kFullWeight);
  }

  std::span<const float> scores_;
  float temperature_, best_;
  uint64_t kept_weight_ = 0;
  std::vector<uint64_t> heap_;  ///< The keys of the candidates that are not ranked yet.
  std::vector<int32_t> tokens_;
  std::vector<uint64_t> sums_;  ///< The running sum of the weights of `tokens_`.
};

}  // namespace

void edit_logits(std::span<float> logits, const SampledRow& row, std::span<const LogitEdit> edits,
                 int32_t unseen) {
  const auto penalised = [&](float x) { return x < 0 ? x * row.penalty : x / row.penalty; };
  const std::vector<float> edited = mapped(edits, [&](const LogitEdit& edit) {
    if (std::isinf(edit.bias)) return std::min(edit.bias, 0.F);
    const float biased = logits[edit.token] + edit.bias;
    return edit.is_penalised || edit.token == unseen ? penalised(biased) : biased;
  });
  if (unseen >= 0) logits[unseen] = penalised(logits[unseen]);
  if (row.bans_unedited) std::ranges::fill(logits, -HUGE_VALF);
  for (size_t i = 0; i < edits.size(); ++i) logits[edits[i].token] = edited[i];
}

std::vector<int32_t> likeliest_tokens(std::span<const float> scores, int64_t count) {
  std::vector<uint64_t> keys(scores.size());
  for (size_t token = 0; token < scores.size(); ++token)
    keys[token] = ranking_key(scores[token], token);
  count = std::min(count, std::ssize(keys));
  std::ranges::partial_sort(keys, keys.begin() + count, std::greater());
  keys.resize(count);
  return mapped(keys, token_of_key);
}

std::vector<int32_t> kept_tokens(std::span<const float> scores, const SampledRow& row) {
  const int32_t best = likeliest_token(scores);
  if (!std::isfinite(scores[best])) return {best};
  Ranking ranking(scores, row, scores[best]);
  const size_t last = ranking.reach(1);
  return sublist(ranking.tokens(), 0, last + 1);
}

int32_t choose_token(std::span<const float> scores, const SampledRow& row) {
  const int32_t best = likeliest_token(scores);
  if (row.temperature == 0 || !std::isfinite(scores[best])) return best;
  Ranking ranking(scores, row, scores[best]);
  const size_t rank = ranking.reach(row.uniform);
  return ranking.tokens()[rank];
}

int32_t sample_row(std::span<float> logits, int64_t number, const int32_t* words,
                   const int32_t* earlier_tokens) {
  const SampledRow& row = reinterpret_cast<const SampledRow*>(words)[number];
  const std::span edits(reinterpret_cast<const LogitEdit*>(words + row.first_edit), row.edits);
  edit_logits(logits, row, edits, row.unseen < 0 ? -1 : earlier_tokens[row.unseen]);
  return choose_token(logits, row);
}

}  // namespace kiln
