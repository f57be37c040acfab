#pragma once

#include "import/formula.h"

namespace kiln::generate {

/// What picks tokens, beside the sizes kCandidates and kPenalised.
struct Sampler {
  enum Knob : uint8_t { kTemperature, kTopP, kPenalty, kKnobs };

  Formula knobs;  ///< Float32.
  Formula bias;   ///< Float32 [V]. It rules tokens out.
  Formula seed;   ///< A uint64 scalar.

  /// Int64 [B, 1], for float32 logits [B, V]. `text` has the tokens so far, and negative numbers.
  /// Each row's `draw` differs from step to step.
  Formula next_tokens(Builder& b, const Formula& logits, const Formula& text,
                      const Formula& draw) const;
};

}  // namespace kiln::generate
