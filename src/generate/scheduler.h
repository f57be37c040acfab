#pragma once

#include <functional>

#include "generate/batch.h"

namespace kiln::generate {

/// Continuous batching: decides which tokens each step reads, and which pages they get.
///
/// Under a budget of tokens, decoding sequences come first, and pieces of prompts fill the rest,
/// both in their order of arrival. When no page is left, the newest sequence gives up its own, and
/// is computed again later.
class Scheduler {
 public:
  using Sequences = std::vector<std::shared_ptr<TokenSequence>>;
  /// Makes the KV cache hold as many pages as it can, up to that number. Returns how many it does.
  using Grow = std::function<int64_t(int64_t pages)>;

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
  /// Forgets the steps in flight, and all that the pages hold. The pool then has this size.
  void start_again(int64_t pages);

 private:
  Batch fill(const Job* alone, int64_t token_budget);
  bool admit(TokenSequence& sequence, int64_t spare_pages);
  bool extend(TokenSequence& sequence, int64_t length, Batch& batch, bool may_evict);
  void add_entry(const std::shared_ptr<TokenSequence>& sequence, int64_t most_tokens, Batch& batch);
  void add_drafts(Batch& batch, int64_t token_budget);
  Extents draft_for(const TokenSequence& sequence, int64_t most) const;
  bool make_room(int64_t pages);
  int64_t wanted_pages() const;
  /// Evicts the newest other sequence that has pages, and says whether there was one.
  bool evict_for(const TokenSequence& wanting, bool spares_earlier);
  void evict(TokenSequence& sequence);

  Grow grow_;
  Sequences sequences_;  ///< In their order of arrival.
  PagePool pool_;
  int64_t most_held_ = 0;
  bool can_grow_ = true;  ///< False for the rest of a step, once that has failed.
  size_t turn_ = 0;
  int ring_half_ = 0;
};

}  // namespace kiln::generate
