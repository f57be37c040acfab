#include "generate/engine.h"

#include <cstdlib>
#include <thread>
#include <utility>

#include "support/algorithm.h"
#include "support/progress.h"

namespace kiln::generate {
namespace {

/// A longer step would use the device no better, and would hold up the decoding sequences.
constexpr int64_t kGpuTokenBudget = 2048, kHostTokenBudget = 512;
/// Where each token gets a copy of its sequence's cache, a layer's copies have this many elements.
constexpr int64_t kMostGatheredOnGpu = 1 << 28, kMostGatheredOnHost = 1 << 24;

/// The spare one, and one for a sequence.
constexpr int64_t kLeastStateSlots = 2;

/// Ends a step whose results cannot be trusted.
struct HalfOverflow : std::exception {};

template <class Error>
bool is_a(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Error&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

struct Engine::Registry {
  std::mutex mutex;
  std::vector<Engine*> engines;
};

Engine::Registry& Engine::registry() {
  static Registry* const all = [] {
    std::atexit(stop_all);
    return new Registry;
  }();
  return *all;
}

void Engine::stop_all() {
  const std::scoped_lock lock(registry().mutex);
  for (Engine* engine : registry().engines) engine->stop();
}

Engine::Engine(const StepCompiler& steps, Backend& backend, int device)
    : steps_(steps),
      backend_(backend),
      allowance_(backend, device),
      scheduler_([this](CacheUnit unit, int64_t count) { return grow_cache(unit, count); }) {
  note_sizes(steps.latest()->step);
  const std::scoped_lock lock(registry().mutex);
  registry().engines.push_back(this);
}

Engine::~Engine() {
  stop();
  const std::scoped_lock lock(registry().mutex);
  std::erase(registry().engines, this);
}

void Engine::stop() {
  is_stopping_ = true;
  std::unique_lock lock(mutex_);
  has_stopped_.wait(lock, [&] { return !has_thread(); });
}

void Engine::free_cache_if_idle() {
  const std::scoped_lock lock(mutex_);
  if (has_thread()) return;
  runner_.reset();
  scheduler_.start_again();
}

void Engine::note_sizes(const StepInterface& step) {
  page_bytes_ = KvCache::bytes_of(CacheUnit::Page, step);
  least_state_bytes_ = kLeastStateSlots * KvCache::bytes_of(CacheUnit::StateSlot, step);
}

// A text whose length the caller has left open ends where the memory does.
void Engine::fit_to_memory(Job& job) const {
  int64_t longest = 0, longest_prompt = 0;
  for (int64_t row = 0; row < std::ssize(job.rows); ++row) {
    longest = std::max(longest, job.final_length(row) - 1);
    longest_prompt = std::max(longest_prompt, std::ssize(job.rows[row].prompt));
  }
  const auto tokens_in = [&](int64_t bytes) {
    return std::max<int64_t>((bytes - least_state_bytes_) / page_bytes_ - 1, 0) * kPageTokens;
  };
  if (longest <= tokens_in(allowance_.held())) return;
  const int64_t bytes = std::max(allowance_.most(), allowance_.held());
  const int64_t needed = job.has_own_length ? longest : longest_prompt;
  if (needed > tokens_in(bytes))
    reject(
        "the request needs a KV cache of {} tokens, which takes {} bytes, and there is room for {} "
        "tokens in {} bytes",
        needed, (ceil_div(needed, kPageTokens) + 1) * page_bytes_ + least_state_bytes_,
        tokens_in(bytes), bytes);
  job.capacity = std::min(job.capacity, tokens_in(bytes));
}

void Engine::submit(const std::shared_ptr<Job>& job) {
  fit_to_memory(*job);
  const std::scoped_lock lock(mutex_);
  if (is_stopping_) fail("the process is ending");
  if (thread_owner_ != 0 && !has_thread())
    fail("the process was forked while this generator was at work; make another in the child");
  if (!has_thread()) std::thread([this] { work(); }).detach();
  thread_owner_ = getpid();
  new_jobs_.push_back(job);
}

void Engine::work() {
  const LogSink to_a_caller = [&](LogLevel level, std::string_view text) {
    if (!scheduler_.sequences().empty())
      scheduler_.sequences().front()->job->outbox->send_message(level, text);
  };
  const LogDiversion diversion(to_a_caller);
  const Deadline deadline{.is_cancelled = [&] { return is_stopping_.load(); },
                          .between_checks = HUGE_VAL};
  const Watchdog watchdog(deadline);
  while (has_work()) {
    try {
      step();
    } catch (...) {
      recover(std::current_exception());
    }
  }
}

bool Engine::has_work() {
  scheduler_.remove_ended();
  held_pages_ = scheduler_.pool().held();
  const std::scoped_lock lock(mutex_);
  if (!new_jobs_.empty() || !scheduler_.sequences().empty() || !in_flight_.empty()) return true;
  most_tokens_ = INT64_MAX;
  promised_pages_ = 0;
  thread_owner_ = 0;
  has_stopped_.notify_all();
  return false;
}

// On a GPU, each step is queued before the tokens of the one before are read, so that the device
// does not wait for the host.
void Engine::step() {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Job>> jobs = std::exchange(new_jobs_, {});
  lock.unlock();
  for (const auto& job : jobs) scheduler_.add(job);
  if (is_stopping_) throw Cancelled("the generator has been shut down");
  choose_runner();

  Batch batch = scheduler_.schedule(token_budget());
  if (batch.entries.empty()) return in_flight_.empty() ? wait_for_memory() : complete_oldest();
  held_pages_ = scheduler_.pool().held();
  has_remade_pool_ = false;
  runner_->queue(in_flight_.emplace_back(std::move(batch)));
  Scheduler::note_queued(in_flight_.back());
  if (in_flight_.size() > 1) complete_oldest();
  if (!runner_->is_on_gpu() || scheduler_.must_see_tokens_of(in_flight_.back())) complete_oldest();
}

// After an overflow, the sequences that were there finish in float32, which shows all the values
// that are too large. The rest then go on in float16, with those values kept wide.
void Engine::choose_runner() {
  const bool measures =
      std::ranges::any_of(scheduler_.sequences(), &TokenSequence::has_seen_overflow);
  if (runner_ &&
      (runner_->compiled().probe.has_value() == measures || scheduler_.sequences().empty()))
    return;
  runner_.reset();
  in_flight_.clear();
  scheduler_.start_again();
  runner_.emplace(measures ? steps_.measuring() : steps_.latest(), backend_, allowance_,
                  steps_.wide_nodes());
  scheduler_.schedule_for(runner_->compiled().step);
  if (!measures) note_sizes(runner_->compiled().step);
}

int64_t Engine::token_budget() const {
  const bool is_on_gpu = runner_->is_on_gpu();
  const int64_t budget = std::min(is_on_gpu ? kGpuTokenBudget : kHostTokenBudget, most_tokens_);
  const StepInterface& step = runner_->compiled().step;
  if (!step.gathers_cache || step.caches.empty()) return budget;
  int64_t longest = kPageTokens;
  for (const auto& sequence : scheduler_.sequences())
    longest = std::max(longest, sequence->length());
  const int64_t width = std::ranges::max(step.caches, {}, &StepInterface::Cache::width).width;
  const int64_t most = is_on_gpu ? kMostGatheredOnGpu : kMostGatheredOnHost;
  return std::clamp<int64_t>(most / std::max<int64_t>(longest * width, 1), 1, budget);
}

// Neither pool ever shrinks, so each must leave room for the other. Otherwise a few long texts
// would take all the memory as pages, and later requests would find no slots.
int64_t Engine::share_of_memory(CacheUnit unit) const {
  constexpr int64_t kSlotsToLeaveRoomFor = 64;
  const StepInterface& step = runner_->compiled().step;
  if (step.states.empty()) return INT64_MAX;
  const int64_t most = allowance_.most(), page = KvCache::bytes_of(CacheUnit::Page, step),
                slot = KvCache::bytes_of(CacheUnit::StateSlot, step);
  if (unit == CacheUnit::StateSlot)
    return std::max(std::min(most / 2, most - promised_pages_ * page) / slot, kLeastStateSlots);
  return std::max((most - std::min(most / 4, kSlotsToLeaveRoomFor * slot)) / page, promised_pages_);
}

int64_t Engine::grow_cache(CacheUnit unit, int64_t count) {
  KvCache& cache = runner_->cache();
  const int64_t unit_bytes = KvCache::bytes_of(unit, runner_->compiled().step);
  count = std::min(count, share_of_memory(unit));
  const int64_t bytes = allowance_.held() + (count - cache.count(unit)) * unit_bytes;
  if (allowance_.held_by_others() > 0 && allowance_.most() - allowance_.held_by_others() < bytes) {
    // The registry is locked at exit, while that waits for this thread.
    const std::unique_lock lock(registry().mutex, std::try_to_lock);
    for (Engine* other : lock ? registry().engines : std::vector<Engine*>()) {
      if (other->allowance_.device() == allowance_.device()) other->free_cache_if_idle();
    }
  }
  // Another process may have taken the memory meanwhile, and less may still be there.
  for (; count > cache.count(unit); count = (count + cache.count(unit)) / 2) {
    try {
      cache.grow_to(unit, count, runner_->session());
      break;
    } catch (const graphkiln::DeviceLost&) {
      throw;
    } catch (const SystemError& error) {
      log(LogLevel::Debug, "the KV cache cannot grow to {} units of {} bytes: {}", count,
          unit_bytes, error.what());
    }
  }
  return cache.count(unit);
}

// Nothing runs, and no sequence can get its pages.
void Engine::wait_for_memory() {
  constexpr std::chrono::milliseconds kNap{5};
  if (scheduler_.sequences().empty()) return;
  const std::shared_ptr<TokenSequence> stuck = scheduler_.make_way();
  if (!stuck) return;
  const StepInterface& step = runner_->compiled().step;
  const int64_t bytes =
      (ceil_div(stuck->length(), kPageTokens) + 1) * KvCache::bytes_of(CacheUnit::Page, step) +
      kLeastStateSlots * KvCache::bytes_of(CacheUnit::StateSlot, step);
  if (allowance_.held_by_others() > 0 && bytes <= allowance_.most()) {
    // The generators that it waits for may need its own memory to finish.
    runner_.reset();
    scheduler_.start_again();
    return std::this_thread::sleep_for(kNap);
  }
  promised_pages_ = ceil_div(stuck->job->final_length(stuck->row), kPageTokens) + 1;
  // A pool that cannot grow beside itself may still be made anew.
  if (allowance_.held() > 0 && !std::exchange(has_remade_pool_, true)) return runner_.reset();
  const SystemError error(
      fmt::format("out of memory: a KV cache of {} tokens needs {} bytes, and {} are left for it",
                  stuck->length(), bytes, allowance_.held()));
  fail_job(*stuck->job, std::make_exception_ptr(error));
}

void Engine::complete_oldest() {
  const Batch& batch = in_flight_.front();
  const Extents sampled = runner_->await_tokens(batch);
  if (runner_->take_overflow()) throw HalfOverflow();
  for (const Batch::Entry& entry : batch.entries) {
    if (entry.sampled == 0 || entry.sequence->has_ended) continue;
    --entry.sequence->unseen;
    entry.sequence->search ? advance_beam(entry) : accept_tokens(entry, sampled);
  }
  in_flight_.erase(in_flight_.begin());
}

void Engine::accept_tokens(const Batch::Entry& entry, const Extents& sampled) {
  TokenSequence& sequence = *entry.sequence;
  const Job& job = *sequence.job;
  std::vector<Token> tokens;
  for (int64_t i = 0; i == 0 || (i < entry.sampled && tokens.back().id == entry.draft[i - 1]);
       ++i) {
    const Job::Logits logits =
        job.needs_logits() ? runner_->logits(entry.first_sampled + i) : nullptr;
    int64_t id = sampled[entry.first_sampled + i];
    if (job.chooses_on_host()) {
      std::vector<float> scores = *logits;
      id = choose_token(scores, job.edit(scores, sequence.row, sequence.tokens));
    }
    tokens.push_back(job.token_for(sequence.row, id, entry.end + i, logits));
    if (tokens.back().ending != Ending::None) break;
  }
  for (const Token& token : tokens) sequence.tokens.push_back(token.id);
  sequence.has_ended = tokens.back().ending != Ending::None;
  if (!entry.draft.empty()) {
    sequence.computed += std::ssize(tokens) - 1;
    sequence.lookup.learn(std::ssize(entry.draft), std::ssize(tokens) - 1);
  }
  job.outbox->send(std::move(tokens));
}

void Engine::advance_beam(const Batch::Entry& entry) {
  TokenSequence& beam = *entry.sequence;
  BeamSearch& search = *beam.search;
  const Job::Logits logits = runner_->logits(entry.first_sampled);
  beam.awaits_beams = true;
  if (!search.add(beam.beam, beam.tokens, logits)) return;
  const std::vector<BeamSearch::Successor> successors = search.advance();
  scheduler_.branch(search, successors);
  if (successors.empty()) beam.job->outbox->send(search.best());
}

void Engine::fail_job(Job& job, const std::exception_ptr& error) {
  job.outbox->send_error(error);
  for (const auto& sequence : scheduler_.sequences()) {
    sequence->has_ended |= sequence->job.get() == &job;
    sequence->job->is_suspect = false;
  }
}

// The tokens that were handed out are sound, as each was checked first. The KV cache may not be, so
// every sequence that goes on is computed again.
void Engine::recover(const std::exception_ptr& error) {
  std::vector<std::shared_ptr<Job>> involved;
  int64_t tokens = 0;
  for (const Batch& batch : in_flight_) {
    tokens = std::max(tokens, batch.tokens);
    for (const Batch::Entry& entry : batch.entries) find_or_append(involved, entry.sequence->job);
  }
  // An index that comes of an overflow may be bad through no fault of the caller's.
  bool has_overflowed = is_a<HalfOverflow>(error);
  bool is_fatal = involved.empty() || is_a<Cancelled>(error) || is_a<graphkiln::DeviceLost>(error);
  try {
    if (runner_) runner_->drain();
    has_overflowed |= runner_ && runner_->take_overflow() && is_a<InputError>(error);
  } catch (const std::exception&) {
    is_fatal = true;
  }
  runner_.reset();
  in_flight_.clear();
  scheduler_.start_again();

  if (is_fatal) {
    for (const auto& sequence : scheduler_.sequences()) {
      sequence->job->outbox->send_error(error);
      sequence->has_ended = true;
    }
  } else if (has_overflowed) {
    for (const auto& sequence : scheduler_.sequences()) sequence->has_seen_overflow = true;
  } else if (!is_a<InputError>(error) && tokens > 1) {
    most_tokens_ = tokens / 2;
  } else if (involved.size() == 1) {
    fail_job(*involved[0], error);
  } else {
    for (const auto& job : involved) job->is_suspect = true;
  }
}

}  // namespace kiln::generate
