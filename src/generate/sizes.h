#pragma once

#include "ir/ops.h"

namespace kiln::generate {

/// The tokens in a page of the KV cache.
constexpr int64_t kPageTokens = op::PagedAttention::kPageUnit;
/// The most tokens that one step samples.
constexpr int64_t kMostSampled = 512;

/// What the memory of sequences is handed out in. A slot holds all the states of one sequence.
enum class CacheUnit : uint8_t { Page, StateSlot };

/// The size symbols of a step's graph.
enum Size : uint8_t {
  /// The length of the KV cache before one token. No shape of a step mentions it, as each of the
  /// step's tokens has its own.
  kCachedTokens,
  kCacheWindow,  ///< An upper bound on kCachedTokens.
  kTokens,       ///< Those that the step reads, of all its sequences.
  kSampled,      ///< Those of them that get logits, and a next token.
  kRuns,         ///< As in op::PagedAttention.
  kSequences,    ///< Those that the step reads tokens of, if the model has states, and otherwise 0.
  kPoolPages,
  kStateSlots,
  kWords,       ///< The room of the input that describes the step.
  kRows,        ///< Of the decoder's other inputs, such as the encoder's results.
  kFirstOther,  ///< From here on, the further open axes of those.
};

inline Dim symbol(Size size) { return Dim::size(size); }

}  // namespace kiln::generate
