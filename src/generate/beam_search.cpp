#include "generate/beam_search.h"

#include <utility>

#include "support/algorithm.h"
#include "support/hash.h"

namespace kiln::generate {

int64_t BeamSearch::candidates_to_keep() const {
  return std::max<int64_t>(2, 1 + std::ssize(job_.configuration.stop_tokens)) * job_.beams();
}

float BeamSearch::penalised(float score, int64_t length) const {
  return score /
         static_cast<float>(std::pow(length, job_.configuration.length_penalty.value_or(1)));
}

bool BeamSearch::add(int beam, const Extents& history, const Job::Logits& logits) {
  std::vector<float> scores = *logits;
  const float total = log_sum_exp(scores);
  for (float& score : scores) score -= total;
  const SampledRow sampling = job_.edit(scores, row_, history);
  const bool draws = sampling.temperature > 0;
  const uint64_t seed = mix(mix(job_.rows[row_].seed, history.size()), beam);
  for (const int32_t token :
       draws ? kept_tokens(scores, sampling) : likeliest_tokens(scores, candidates_to_keep())) {
    float score = beams_[beam].score + scores[token] / (draws ? sampling.temperature : 1);
    if (std::isnan(score)) score = -HUGE_VALF;
    // The greatest of these are a sample without replacement.
    const double noise = draws ? -std::log(-std::log(uniform_of(seed, token))) : 0;
    candidates_.push_back({beam, token, score, score + static_cast<float>(noise), logits});
  }
  return ++beams_added_ == beams_.size();
}

std::vector<BeamSearch::Successor> BeamSearch::advance() {
  std::vector<Candidate> candidates = std::exchange(candidates_, {});
  beams_added_ = 0;
  std::ranges::sort(candidates, {},
                    [](const Candidate& x) { return std::tuple(-x.priority, x.parent, x.token); });
  const int64_t length = std::ssize(job_.rows[row_].prompt) + std::ssize(beams_[0].tokens);
  std::vector<std::pair<Hypothesis, int>> unfinished;
  for (int64_t rank = 0; rank < std::min(std::ssize(candidates), candidates_to_keep()); ++rank) {
    const auto& [parent, token, score, priority, logits] = candidates[rank];
    if (rank > 0 && score == -HUGE_VALF) break;
    Hypothesis longer{beams_[parent].tokens, score};
    longer.tokens.push_back(job_.token_for(row_, token, length, logits));
    if (longer.tokens.back().ending == Ending::None) {
      unfinished.emplace_back(std::move(longer), parent);
    } else if (rank < job_.beams()) {
      longer.score = penalised(score, std::ssize(longer.tokens));
      finished_.push_back(std::move(longer));
    }
  }
  const auto keep_best = [&](auto& texts, const auto& score_of) {
    // An insertion sort, as they are few, and equal ones must keep their order.
    for (auto next = texts.begin(); next != texts.end(); ++next) {
      const auto place = std::ranges::upper_bound(texts.begin(), next, std::invoke(score_of, *next),
                                                  std::greater(), score_of);
      std::rotate(place, next, next + 1);
    }
    texts.resize(std::min(std::ssize(texts), job_.beams()));
  };
  keep_best(finished_, &Hypothesis::score);
  keep_best(unfinished, [](const auto& x) { return x.first.score; });
  beams_ = mapped(unfinished, [](const auto& x) { return x.first; });
  if (!can_improve()) return {};
  return mapped(unfinished,
                [](const auto& x) { return Successor{x.second, x.first.tokens.back().id}; });
}

bool BeamSearch::can_improve() const {
  const Configuration& c = job_.configuration;
  if (beams_.empty()) return false;
  if (std::ssize(finished_) < job_.beams()) return true;
  if (c.early_stopping == EarlyStopping::AtOnce) return false;
  const bool may_be_longest =
      c.early_stopping == EarlyStopping::Never && c.length_penalty.value_or(1) > 0;
  const int64_t length = may_be_longest
                             ? job_.final_length(row_) - std::ssize(job_.rows[row_].prompt)
                             : std::ssize(beams_[0].tokens);
  return penalised(beams_[0].score, length) > finished_.back().score;
}

}  // namespace kiln::generate
