#pragma once

#include <functional>

#include "generate/batch.h"

namespace kiln::generate {

/// Continuous batching: decides which tokens each step reads, and which pages they get.
///
/// Under a budget of tokens, decoding sequences come first, and pieces of prompts fill the rest,
/// both in their order of arrival. When no page is left, the newest sequence gives up its own, and
/// is computed again later.
///
/// If the model has states, a sequence with pages has a slot for those too. A state cannot be cut
/// back to an earlier token, so such a model reuses no prefix, and checks no draft.
class Scheduler {
 public:
  using Sequences = std::vector<std::shared_ptr<TokenSequence>>;
  /// Makes the KV cache hold as many units as it can, up to that number. Returns how many it does.
  using Grow = std::function<int64_t(CacheUnit, int64_t count)>;

  explicit Scheduler(Grow grow) : grow_(std::move(grow)) {}

  const Sequences& sequences() const { return sequences_; }
  const PagePool& pool() const { return pool_; }

  void add(const std::shared_ptr<Job>& job);
  /// Frees the sequences that have ended, or that their callers have dropped.
  void remove_ended();

  /// It has no entry if all the sequences wait for pages or for steps in flight.
  Batch schedule(int64_t token_budget);
  /// Notes that its step has been queued.
  static void note_queued(const Batch& batch);
  /// Whether the step after this one should wait until the host has seen this one's tokens.
  bool must_see_tokens_of(const Batch& batch) const;

  /// Replaces the beams of a search, which share their parents' pages.
  void branch(const BeamSearch& search, const std::vector<BeamSearch::Successor>& successors);

  /// When nothing can run, takes the pages of a sequence for the first that is ready. Returns that
  /// one if no other had any, and otherwise null.
  std::shared_ptr<TokenSequence> make_way();
  /// Forgets the steps in flight, and all that the KV cache holds, which is then empty.
  void start_again();
  /// Says which step the batches are for, from an empty KV cache on.
  void schedule_for(const StepInterface& step) { step_ = step; }

 private:
  Batch fill(const Job* alone, int64_t token_budget);
  bool admit(TokenSequence& sequence, int64_t spare_pages);
  bool extend(TokenSequence& sequence, int64_t length, Batch& batch, bool may_evict);
  void add_entry(const std::shared_ptr<TokenSequence>& sequence, int64_t most_tokens, Batch& batch);
  void add_drafts(Batch& batch, int64_t token_budget);
  Extents draft_for(const TokenSequence& sequence, int64_t most) const;
  bool shares_prefixes(const TokenSequence& sequence) const;
  bool table_condition_at(const TokenSequence& sequence, int64_t length) const;
  bool needs_state_slot(const TokenSequence& sequence) const;
  bool make_state_slot_available();
  void release_state(int32_t slot);
  bool make_room(int64_t pages);
  int64_t wanted_pages() const;
  /// Evicts the newest other sequence that has pages, and says whether there was one.
  bool evict_for(const TokenSequence& wanting, bool spares_earlier);
  void evict(TokenSequence& sequence);

  Grow grow_;
  Sequences sequences_;  ///< In their order of arrival.
  StepInterface step_;
  PagePool pool_, state_slots_;
  int64_t most_held_ = 0;
  /// Each is false for the rest of a step, once that has failed.
  bool can_grow_ = true, can_add_slots_ = true;
  size_t turn_ = 0;
  int ring_half_ = 0;
};

}  // namespace kiln::generate
