#include "generate/step_runner.h"

#include <bit>
#include <cstring>

#include "support/algorithm.h"

namespace kiln::generate {
namespace {

/// Session::time() uses those before it.
constexpr int kFirstMark = 2;

int64_t next_power_of_two(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
}

/// Each size on a GPU has a CUDA graph, so counts are rounded up until they recur. Steps of a few
/// tokens are bound by memory, and lose nothing by it.
int64_t bucket_of(int64_t count) {
  constexpr int64_t kLeastStep = 32, kStepsPerDoubling = 4;
  const int64_t power = next_power_of_two(count);
  return std::min(power, round_up(count, std::max(kLeastStep, power / 2 / kStepsPerDoubling)));
}

/// Writes the words that describe a step. Its padding is tokens 0 at position 0 of the spare page,
/// and sequences without tokens in the spare slot.
class Description {
 public:
  Description(const Batch& batch, const Extents& sizes, int64_t longest_run)
      : longest_run_(longest_run), table_length_(pages_in_window().evaluate(sizes)) {
    static const Shape kStarts =
        mapped(sequence(0, static_cast<int>(Field::Edits) + 1),
               [](int field) { return start_of(static_cast<Field>(field)); });
    starts_ = evaluate(kStarts, sizes);
    words_.resize(starts_.back());
    set(Field::RingStart, 0, batch.ring_half * kMostSampled);
    for (const Batch::Entry& entry : batch.entries) {
      if (sizes[kSequences] > 0) add_sequence(entry);
      add_tokens(entry);
      add_choices(entry);
    }
    for (; sequences_ <= sizes[kSequences]; ++sequences_) set(Field::Offsets, sequences_, tokens_);
    for (int64_t row = batch.sampled; row < sizes[kSampled]; ++row) set_row(row, {});
    add_runs(sizes[kTokens] - tokens_, {}, 0);
    for (; tokens_ < sizes[kTokens]; ++tokens_) set(Field::Lengths, tokens_, 1);
  }

  Tensor tensor() const {
    return Tensor::at(words_.data(), kHost, DType::I32, {std::ssize(words_)}, {});
  }

 private:
  int32_t* start(Field field) { return words_.data() + starts_[static_cast<size_t>(field)]; }
  void set(Field field, int64_t place, int64_t value) {
    start(field)[place] = static_cast<int32_t>(value);
  }
  void set_row(int64_t number, const SampledRow& row) {
    std::memcpy(reinterpret_cast<SampledRow*>(start(Field::SampledRows)) + number, &row,
                sizeof(row));
  }

  /// For the next `count` tokens.
  void add_runs(int64_t count, std::span<const int32_t> pages, int64_t row) {
    for (int64_t first = tokens_; first < tokens_ + count; first += longest_run_, ++runs_) {
      const int64_t length = std::min(longest_run_, tokens_ + count - first);
      set(Field::Runs, 2 * runs_, first);
      set(Field::Runs, 2 * runs_ + 1, length);
      set(Field::RowOfRun, runs_, row);
      std::copy_n(pages.begin(), std::min(std::ssize(pages), table_length_),
                  start(Field::Pages) + runs_ * table_length_);
      std::fill_n(start(Field::RunOf) + first, length, runs_);
      std::fill_n(start(Field::RowOf) + first, length, row);
    }
  }

  void add_sequence(const Batch::Entry& entry) {
    std::fill_n(start(Field::SequenceOf) + tokens_, entry.tokens(), sequences_);
    set(Field::Offsets, sequences_, tokens_);
    set(Field::OldSlots, sequences_, entry.old_state_slot);
    set(Field::NewSlots, sequences_++, entry.sequence->state_slot);
  }

  void add_tokens(const Batch::Entry& entry) {
    const TokenSequence& own = *entry.sequence;
    add_runs(entry.tokens(), own.pages, own.job->others.empty() ? 0 : own.row);
    for (int64_t place = entry.first; place < entry.first + entry.tokens(); ++place, ++tokens_) {
      set(Field::Ids, tokens_,
          place >= entry.end               ? entry.draft[place - entry.end]
          : place < std::ssize(own.tokens) ? own.tokens[place]
                                           : ~own.unseen_place);
      set(Field::Lengths, tokens_, place + 1);
      set(Field::TableConditions, tokens_, own.table_condition);
      set(Field::Slots, tokens_,
          own.pages[place / kPageTokens] * kPageTokens + place % kPageTokens);
    }
  }

  void add_choices(const Batch::Entry& entry) {
    const TokenSequence& own = *entry.sequence;
    const Extents drafted = entry.draft.empty() ? Extents() : joined(own.tokens, entry.draft);
    const std::span history = entry.draft.empty() ? own.tokens : drafted;
    for (int64_t i = 0; i < entry.sampled; ++i) {
      Choice choice = own.job->processor.choice_after(
          own.job->rows[own.row], history.first(own.tokens.size() + i), own.unseen > 0);
      if (own.unseen > 0 && choice.row.penalty != 1) choice.row.unseen = own.unseen_place;
      choice.row.first_edit = static_cast<int32_t>(words_.size());
      choice.row.edits = static_cast<int32_t>(choice.edits.size());
      for (const LogitEdit& edit : choice.edits) {
        const auto own_words = std::bit_cast<std::array<int32_t, sizeof(edit) / 4>>(edit);
        words_.insert(words_.end(), own_words.begin(), own_words.end());
      }
      set_row(entry.first_sampled + i, choice.row);
      set(Field::Sampled, entry.first_sampled + i, tokens_ - entry.sampled + i);
    }
  }

  int64_t longest_run_, table_length_;
  Extents starts_;
  std::vector<int32_t> words_;
  int64_t tokens_ = 0, runs_ = 0, sequences_ = 0;
};

}  // namespace

StepRunner::StepRunner(std::shared_ptr<const CompiledStep> compiled, Backend& backend,
                       CacheAllowance& allowance, WideNodes& wide_nodes)
    : compiled_(std::move(compiled)),
      backend_(backend),
      wide_nodes_(wide_nodes),
      stepper_(backend.open({})),
      reader_(backend.open({})),
      cache_(compiled_->step, backend, allowance),
      ring_(backend.allocate(DType::I32, {2 * kMostSampled, 1})) {
  stepper_->clear(ring_);
}

// The steps in flight still write to the tensors.
StepRunner::~StepRunner() {
  try {
    drain();
  } catch (const std::exception& error) {
    log(LogLevel::Debug, "a step that nobody waited for failed: {}", error.what());
  }
}

void StepRunner::drain() {
  try {
    stepper_->wait();
  } catch (const InputError& error) {
    log(LogLevel::Debug, "a step that was given up failed: {}", error.what());
  }
}

Extents StepRunner::sizes_for(const Batch& batch) const {
  // A paged attention visits only the keys that there are, so a wide window costs it nothing.
  constexpr int64_t kLeastGpuWindow = 1024;
  const StepInterface& step = compiled_->step;
  const Job& job = *batch.entries[0].sequence->job;
  Extents sizes = job.sizes;
  if (job.others.empty()) sizes[kRows] = 1;
  sizes[kTokens] = is_on_gpu() ? bucket_of(batch.tokens) : batch.tokens;
  sizes[kSampled] = std::max<int64_t>(batch.sampled, 1);
  sizes[kRuns] = ceil_div(sizes[kTokens] - batch.tokens, step.longest_run);
  sizes[kSequences] = step.states.empty() ? 0 : std::ssize(batch.entries);
  sizes[kPoolPages] = cache_.count(CacheUnit::Page);
  sizes[kStateSlots] = cache_.count(CacheUnit::StateSlot);
  int64_t window = 0;
  for (const Batch::Entry& entry : batch.entries) {
    sizes[kRuns] += ceil_div(entry.tokens(), step.longest_run);
    window = std::max(window, round_up(entry.first + entry.tokens(), kPageTokens));
  }
  if (is_on_gpu()) {
    sizes[kSampled] = bucket_of(sizes[kSampled]);
    sizes[kSequences] = bucket_of(sizes[kSequences]);
    sizes[kRuns] = std::min(next_power_of_two(sizes[kRuns]), sizes[kTokens]);
    window = std::max(next_power_of_two(window), step.gathers_cache ? 0 : kLeastGpuWindow);
  }
  sizes[kCacheWindow] = std::min(window, job.model_limit) - 1;

  // The job has checked the rest.
  for (const Check& check : step.window_checks) {
    for (const Batch::Entry& entry : batch.entries) {
      sizes[kCachedTokens] = entry.first;
      if (!check.holds(sizes)) reject("{}", check.explain(sizes));
    }
  }
  sizes[kCachedTokens] = 0;
  return sizes;
}

// It only grows, so that the CUDA graphs keep their addresses.
void StepRunner::reserve(Tensor& tensor, DType dtype, Extents shape) {
  if (tensor.shape()[0] >= shape[0]) return;
  stepper_->wait();
  shape[0] = next_power_of_two(shape[0]);
  tensor = {};
  tensor = backend_.allocate(dtype, shape);
}

void StepRunner::queue(const Batch& batch) {
  constexpr int64_t kLeastWords = 1 << 12;
  const StepInterface& step = compiled_->step;
  Extents sizes = sizes_for(batch);
  const Description description(batch, sizes, step.longest_run);
  const Tensor words = description.tensor();
  reserve(description_, DType::I32, {std::max(words.count(), kLeastWords)});
  reserve(logits_, step.logits_type, {sizes[kSampled], step.vocabulary});
  sizes[kWords] = description_.count();

  for (const auto& [from, to] : batch.page_copies) cache_.copy_page(from, to, *stepper_);
  stepper_->copy(rows_of(description_, 0, words.count()), words);
  const std::vector<Tensor> inputs = joined(joined({description_, ring_}, cache_.tensors()),
                                            batch.entries[0].sequence->job->others);
  const std::vector<Tensor> outputs =
      joined({rows_of(logits_, 0, sizes[kSampled]), ring_}, cache_.tensors());
  if (compiled_->probe) {
    wide_nodes_.add_if_overflowing(compiled_->probe->run(*stepper_, sizes, inputs, outputs));
  } else {
    stepper_->run(compiled_->executable, sizes, inputs, outputs);
  }
  stepper_->mark(kFirstMark + batch.ring_half);
}

Extents StepRunner::await_tokens(const Batch& batch) {
  stepper_->await_mark(kFirstMark + batch.ring_half);
  return reader_->on_host(rows_of(ring_, batch.ring_half * kMostSampled, batch.sampled))
      .values<int64_t>();
}

Job::Logits StepRunner::logits(int64_t row) {
  const Tensor found = reader_->on_host(rows_of(logits_, row, 1));
  const auto scores = std::make_shared<std::vector<float>>(found.count());
  if (found.dtype() == DType::F32) {
    std::memcpy(scores->data(), found.bytes().data(), found.bytes().size());
  } else {
    std::ranges::copy(found.values<double>(), scores->begin());
  }
  return scores;
}

}  // namespace kiln::generate
