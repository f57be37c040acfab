#include "generate/scheduler.h"

#include <ranges>

#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::generate {
namespace {

/// A step of so few tokens takes about as long as its weights take to read, so drafts are cheap.
constexpr int64_t kMostSpeculatingSequences = 4, kMostTokensWithDrafts = 12;

/// A step has one set of other inputs, and a suspect is run alone to find out whether it fails.
const Job* own_turn_of(const TokenSequence& sequence) {
  const Job& job = *sequence.job;
  return !job.others.empty() || job.is_suspect ? &job : nullptr;
}

PagePool::PageTokens tokens_of_page(const TokenSequence& sequence, int64_t page) {
  return std::span(sequence.tokens).subspan(page * kPageTokens).first<kPageTokens>();
}

}  // namespace

void Scheduler::add(const std::shared_ptr<Job>& job) {
  for (int64_t row = 0; row < std::ssize(job->rows); ++row) {
    const auto sequence =
        std::make_shared<TokenSequence>(TokenSequence{job, row, job->rows[row].prompt});
    if (job->beams() > 1) sequence->search = std::make_shared<BeamSearch>(*job, row);
    sequences_.push_back(sequence);
  }
}

void Scheduler::remove_ended() {
  for (const auto& sequence : sequences_) {
    const Job& job = *sequence->job;
    if (job.outbox->is_closed() || job.is_dropped[sequence->row]) sequence->has_ended = true;
    if (sequence->has_ended) evict(*sequence);
  }
  std::erase_if(sequences_, [](const auto& sequence) { return sequence->has_ended; });
}

Batch Scheduler::schedule(int64_t token_budget) {
  can_grow_ = can_add_slots_ = true;
  std::vector<const Job*> turns;
  for (const auto& sequence : sequences_) {
    find_or_append(turns, own_turn_of(*sequence));
    // With other rotary tables, all its tokens are computed again.
    const bool condition = table_condition_at(*sequence, sequence->length());
    if (std::exchange(sequence->table_condition, condition) != condition) evict(*sequence);
  }
  for (size_t tries = 0; tries < turns.size(); ++tries) {
    Batch batch = fill(turns[turn_++ % turns.size()], token_budget);
    if (batch.entries.empty()) continue;
    add_drafts(batch, token_budget);
    for (Batch::Entry& entry : batch.entries) {
      entry.first_sampled = batch.sampled;
      batch.sampled += entry.sampled;
    }
    batch.ring_half = ring_half_ ^= 1;
    return batch;
  }
  return {};
}

Batch Scheduler::fill(const Job* alone, int64_t token_budget) {
  // A new sequence leaves a page for one in this many of the others, or it would soon be evicted.
  constexpr int64_t kSequencesPerSparePage = 8;
  Batch batch;
  bool admits = true;
  for (const bool takes_decoding : {true, false}) {
    for (const auto& sequence : sequences_) {
      const auto entries = std::ssize(batch.entries);
      if (batch.tokens == token_budget || entries == kMostSampled) return batch;
      const bool is_waiting = sequence->pages.empty();
      const bool is_decoding = !is_waiting && sequence->computed + 1 == sequence->length();
      if (is_decoding != takes_decoding || own_turn_of(*sequence) != alone || !sequence->is_ready())
        continue;
      // None overtakes a sequence that waits for pages.
      if (is_waiting)
        admits = admits && admit(*sequence, ceil_div(entries, kSequencesPerSparePage));
      if ((!is_waiting || admits) && extend(*sequence, sequence->length(), batch, is_decoding))
        add_entry(sequence, step_.stepwise_state.empty() ? token_budget - batch.tokens : 1, batch);
    }
  }
  return batch;
}

// Other inputs, such as the encoder's results, go into the keys and values too.
bool Scheduler::shares_prefixes(const TokenSequence& sequence) const {
  return sequence.job->others.empty() && step_.states.empty();
}

bool Scheduler::table_condition_at(const TokenSequence& sequence, int64_t length) const {
  if (step_.table_condition == 0) return false;
  Extents sizes = sequence.job->sizes;
  sizes[kCachedTokens] = length - 1;
  return step_.table_condition.evaluate(sizes) != 0;
}

bool Scheduler::needs_state_slot(const TokenSequence& sequence) const {
  return !step_.states.empty() && (sequence.state_slot == PagePool::kSparePage ||
                                   state_slots_.is_shared(sequence.state_slot));
}

// The last token is always computed, as its logits are wanted.
bool Scheduler::admit(TokenSequence& sequence, int64_t spare_pages) {
  if (needs_state_slot(sequence) && !make_state_slot_available()) return false;
  const int64_t full_pages =
      shares_prefixes(sequence) ? (std::ssize(sequence.tokens) - 1) / kPageTokens : 0;
  for (; sequence.prefix_pages < full_pages; ++sequence.prefix_pages) {
    const auto page = pool_.find(sequence.prefix, tokens_of_page(sequence, sequence.prefix_pages));
    if (!page) break;
    pool_.share(*page);
    sequence.pages.push_back(*page);
  }
  if (!make_room(ceil_div(sequence.length(), kPageTokens) - sequence.prefix_pages + spare_pages)) {
    evict(sequence);
    return false;
  }
  sequence.computed = sequence.prefix_pages * kPageTokens;
  if (!std::exchange(sequence.has_started, true))
    sequence.job->outbox->reused_tokens += sequence.computed;
  return true;
}

// Gives it pages for that many tokens. A page that beams share is copied before it is written.
bool Scheduler::extend(TokenSequence& sequence, int64_t length, Batch& batch, bool may_evict) {
  const int64_t written = sequence.computed / kPageTokens, pages = ceil_div(length, kPageTokens);
  const auto must_copy = [&] {
    return sequence.search && sequence.computed % kPageTokens != 0 &&
           pool_.is_shared(sequence.pages[written]);
  };
  while ((needs_state_slot(sequence) && !make_state_slot_available()) ||
         !make_room(std::max<int64_t>(pages - std::ssize(sequence.pages), 0) + must_copy())) {
    if (!may_evict || !evict_for(sequence, true)) return false;
  }
  if (must_copy()) {
    const int32_t shared = std::exchange(sequence.pages[written], pool_.take());
    batch.page_copies.emplace_back(shared, sequence.pages[written]);
    pool_.release(shared);
  }
  while (std::ssize(sequence.pages) < pages) sequence.pages.push_back(pool_.take());
  return true;
}

// A page is published as soon as a step is to fill it. Each layer writes all its keys before it
// attends, so even a later sequence of the same step can share it.
void Scheduler::add_entry(const std::shared_ptr<TokenSequence>& sequence, int64_t most_tokens,
                          Batch& batch) {
  TokenSequence& own = *sequence;
  const int64_t end = std::min(own.length(), own.computed + most_tokens);
  batch.entries.push_back(
      {sequence, own.computed, end, {}, end == own.length() ? 1 : 0, 0, own.state_slot});
  if (needs_state_slot(own)) release_state(std::exchange(own.state_slot, state_slots_.take()));
  batch.tokens += end - own.computed;
  const int64_t full_pages =
      shares_prefixes(own) ? std::min(end, std::ssize(own.tokens)) / kPageTokens : 0;
  for (; own.prefix_pages < full_pages; ++own.prefix_pages)
    pool_.publish(own.pages[own.prefix_pages], own.prefix, tokens_of_page(own, own.prefix_pages));
}

Extents Scheduler::draft_for(const TokenSequence& sequence, int64_t most) const {
  const Job& job = *sequence.job;
  if (std::ssize(sequences_) > kMostSpeculatingSequences || job.chooses_on_host() ||
      !step_.states.empty())
    return {};
  most = std::min({most, job.configuration.prompt_lookup_tokens.value_or(most),
                   job.final_length(sequence.row) - sequence.length() - 1});
  while (most > 0 &&
         table_condition_at(sequence, sequence.length() + most) != sequence.table_condition)
    --most;
  return most > 0 ? sequence.lookup.draft(sequence.tokens, most) : Extents();
}

void Scheduler::add_drafts(Batch& batch, int64_t token_budget) {
  const int64_t share =
      (std::min(token_budget, kMostTokensWithDrafts) - batch.tokens) / std::ssize(batch.entries);
  for (Batch::Entry& entry : batch.entries) {
    TokenSequence& sequence = *entry.sequence;
    if (entry.sampled == 0 || sequence.unseen > 0) continue;
    const Extents draft = draft_for(sequence, share);
    if (draft.empty() || !extend(sequence, entry.end + std::ssize(draft), batch, false)) continue;
    entry.draft = draft;
    entry.sampled += std::ssize(draft);
    batch.tokens += std::ssize(draft);
  }
}

void Scheduler::note_queued(const Batch& batch) {
  for (const Batch::Entry& entry : batch.entries) {
    entry.sequence->computed = entry.end;
    if (entry.sampled == 0) continue;
    ++entry.sequence->unseen;
    entry.sequence->unseen_place =
        static_cast<int>(batch.ring_half * kMostSampled + entry.first_sampled);
  }
}

// A draft for the tokens so far makes one likely after the next token too.
bool Scheduler::must_see_tokens_of(const Batch& batch) const {
  return std::ranges::any_of(batch.entries, [&](const Batch::Entry& entry) {
    const Job& job = *entry.sequence->job;
    return job.is_suspect ||
           (entry.sampled > 0 && (job.needs_logits() || job.processor.reads_tokens() ||
                                  !entry.draft.empty() || !draft_for(*entry.sequence, 1).empty()));
  });
}

void Scheduler::branch(const BeamSearch& search,
                       const std::vector<BeamSearch::Successor>& successors) {
  const auto is_beam = [&](const auto& x) { return x->search.get() == &search && !x->has_ended; };
  const auto first = std::ranges::find_if(sequences_, is_beam);
  const Sequences parents(first, std::find_if_not(first, sequences_.end(), is_beam));
  Sequences children;
  for (const auto& [parent, token] : successors) {
    TokenSequence& child =
        *children.emplace_back(std::make_shared<TokenSequence>(*parents[parent]));
    child.tokens.push_back(token);
    child.beam = static_cast<int>(children.size()) - 1;
    child.awaits_beams = false;
    for (const int32_t page : child.pages) pool_.share(page);
    if (child.state_slot != PagePool::kSparePage) state_slots_.share(child.state_slot);
  }
  sequences_.insert(first, children.begin(), children.end());
  for (const auto& parent : parents) parent->has_ended = true;
}

bool Scheduler::make_state_slot_available() {
  if (state_slots_.available() == 0 && can_add_slots_) {
    const int64_t wanted = 2 * std::max<int64_t>(state_slots_.size(), 1);
    state_slots_.grow_to(grow_(CacheUnit::StateSlot, wanted));
    can_add_slots_ = state_slots_.size() >= wanted;
  }
  return state_slots_.available() > 0;
}

void Scheduler::release_state(int32_t slot) {
  if (slot != PagePool::kSparePage) state_slots_.release(slot);
}

bool Scheduler::make_room(int64_t pages) {
  // The pool grows for the sake of idle prefixes too, up to this many times what has been held.
  constexpr int64_t kMostPoolPerHeld = 4;
  most_held_ = std::max(most_held_, pool_.held() + pages);
  const bool keeps_prefixes = pool_.size() < kMostPoolPerHeld * most_held_;
  if (can_grow_ && (keeps_prefixes ? pool_.unused() : pool_.available()) < pages) {
    const int64_t least = std::max<int64_t>(pool_.size(), 1) + pages - pool_.unused();
    const int64_t wanted = std::max(wanted_pages(), least);
    pool_.grow_to(grow_(CacheUnit::Page, wanted));
    can_grow_ = pool_.size() >= wanted;
  }
  return pool_.available() >= pages;
}

// Growing stalls the steps, so it looks ahead. A job by itself shows all that is to come, and
// otherwise the pool doubles.
int64_t Scheduler::wanted_pages() const {
  constexpr int64_t kLeastTokensAhead = 256;
  int64_t pages = 1;
  for (const auto& sequence : sequences_ | std::views::take(kMostSampled)) {
    const int64_t length = sequence->length(), ahead = length + std::max(length, kLeastTokensAhead);
    pages += ceil_div(std::min(ahead, sequence->job->final_length(sequence->row) - 1), kPageTokens);
  }
  const bool is_alone =
      sequences_.front()->job == sequences_.back()->job && pool_.available() == pool_.unused();
  return is_alone && !sequences_.front()->search ? pages : std::max(pages, 2 * pool_.size());
}

bool Scheduler::evict_for(const TokenSequence& wanting, bool spares_earlier) {
  for (const auto& sequence : std::views::reverse(sequences_)) {
    if (sequence.get() == &wanting && spares_earlier) return false;
    if (sequence.get() == &wanting || sequence->pages.empty()) continue;
    evict(*sequence);
    return true;
  }
  return false;
}

// The last pages go first, so that a prefix is forgotten from its end.
void Scheduler::evict(TokenSequence& sequence) {
  for (const int32_t page : std::views::reverse(sequence.pages)) pool_.release(page);
  sequence.pages.clear();
  sequence.computed = sequence.prefix_pages = 0;
  sequence.prefix = sequence.table_condition ? PagePool::kOtherEmptyPrefix : PagePool::kEmptyPrefix;
  release_state(std::exchange(sequence.state_slot, PagePool::kSparePage));
}

std::shared_ptr<TokenSequence> Scheduler::make_way() {
  const auto first = std::ranges::find_if(sequences_, &TokenSequence::is_ready);
  ensure(first != sequences_.end(), "every sequence waits for another");
  return evict_for(**first, false) ? nullptr : *first;
}

void Scheduler::start_again() {
  for (const auto& sequence : sequences_) {
    evict(*sequence);
    sequence->unseen = 0;
  }
  pool_ = {};
  state_slots_ = {};
}

}  // namespace kiln::generate
