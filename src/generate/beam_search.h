#pragma once

#include "generate/job.h"

namespace kiln::generate {

/// The beams of one row, searched as transformers does. It starts with one beam.
class BeamSearch {
 public:
  /// A beam of the next round.
  struct Successor {
    int parent;
    int64_t token;
  };

  BeamSearch(const Job& job, int64_t row) : job_(job), row_(row) {}

  /// Takes one beam's logits, and says whether every beam has now given its own.
  bool add(int beam, const Extents& history, const Job::Logits& logits);
  /// Starts the next round. There is no successor once the search has ended.
  std::vector<Successor> advance();
  /// The new tokens of the best text, once the search has ended.
  std::vector<Token> best() const { return finished_.front().tokens; }

 private:
  struct Hypothesis {
    std::vector<Token> tokens;
    float score = 0;  ///< The sum of their log-probabilities. If it is finished, with its penalty.
  };

  struct Candidate {
    int parent;
    int64_t token;
    float score;
    float priority;  ///< The score, with Gumbel noise if tokens are drawn.
    Job::Logits logits;
  };

  /// So many are looked at that enough go on, even if each beam meets each stop token.
  int64_t candidates_to_keep() const;
  float penalised(float score, int64_t length) const;
  bool can_improve() const;

  const Job& job_;
  int64_t row_;
  std::vector<Hypothesis> beams_ = {{}}, finished_;  ///< The best first.
  std::vector<Candidate> candidates_;
  size_t beams_added_ = 0;
};

}  // namespace kiln::generate
