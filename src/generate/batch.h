#pragma once

#include "generate/beam_search.h"
#include "generate/page_pool.h"
#include "generate/prompt_lookup.h"

namespace kiln::generate {

/// A row of a job, or one of its beams, as the engine's thread knows it.
struct TokenSequence {
  int64_t length() const { return std::ssize(tokens) + unseen; }
  /// Whether a step could take it further.
  bool is_ready() const { return !has_ended && !awaits_beams && length() < job->final_length(row); }

  std::shared_ptr<Job> job;
  int64_t row = 0;
  Extents tokens;        ///< The prompt, and those that the host has seen since.
  int unseen = 0;        ///< Those that steps in flight are sampling after them.
  int unseen_place = 0;  ///< The latest one's, in the ring.

  int64_t computed =
      0;  ///< Its tokens whose keys and values are in the pages, or are on their way.
  std::vector<int32_t> pages;
  int64_t prefix_pages = 0;  ///< How many of them `prefix` names.
  PagePool::Prefix prefix = PagePool::kEmptyPrefix;

  /// Where its states are after those tokens, if the model has any. Beams share one until they go
  /// on.
  int32_t state_slot = PagePool::kSparePage;
  bool table_condition = false;  ///< As it was for those tokens. See StepInterface.

  bool has_started = false, has_ended = false;
  bool has_seen_overflow = false;
  PromptLookup lookup;
  std::shared_ptr<BeamSearch> search;
  int beam = 0;
  bool awaits_beams = false;  ///< Whether it has given its logits, and other beams have not.
};

/// The work of one step.
struct Batch {
  /// Some neighbouring tokens of a sequence.
  struct Entry {
    int64_t tokens() const { return end - first + std::ssize(draft); }

    std::shared_ptr<TokenSequence> sequence;
    int64_t first, end;
    Extents draft;  ///< Guesses at the tokens after those.
    /// How many of its last tokens get a next one, and the first of them among the step's.
    int64_t sampled = 0, first_sampled = 0;
    int32_t old_state_slot = PagePool::kSparePage;  ///< Where its states are before the step.
  };

  std::vector<Entry> entries;
  std::vector<std::pair<int32_t, int32_t>> page_copies;  ///< From and to, before the step.
  int64_t tokens = 0, sampled = 0;
  int ring_half = 0;  ///< Where its tokens go. Steps take turns.
};

}  // namespace kiln::generate
