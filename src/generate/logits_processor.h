#pragma once

#include "generate/configuration.h"
#include "ir/sampling.h"

namespace kiln::generate {

/// What the sampler does for one token.
struct Choice {
  SampledRow row;
  std::vector<LogitEdit> edits;
};

/// Works out on the host what transformers' logits processors would do to one row, as if it were
/// alone.
class LogitsProcessor {
 public:
  struct Row {
    Extents prompt;  ///< The tokens with which the decoder starts.
    Extents source;  ///< What the encoder was given, or else the prompt.
    int64_t max_new_tokens;
    uint64_t seed = 0;
  };

  /// The configuration must outlive it.
  LogitsProcessor(const Configuration& configuration, int64_t vocabulary);

  /// Whether the host must have seen every token before it can prepare the next one's choice.
  bool reads_tokens() const { return reads_tokens_; }

  /// For the token after `history`, which begins with the prompt. With `has_unseen`, one more token
  /// comes between them.
  Choice choice_after(const Row& row, std::span<const int64_t> history, bool has_unseen) const;

 private:
  const Configuration& configuration_;
  int64_t vocabulary_;
  std::vector<SequenceBias> sequences_;  ///< The bad words among them.
  bool reads_tokens_;
};

/// The seed of one row of a call.
uint64_t seed_of_row(uint64_t seed, int64_t row);
/// Draw number `draw` of a seed, between 0 and 1.
double uniform_of(uint64_t seed, uint64_t draw);

}  // namespace kiln::generate
