#pragma once

#include <unistd.h>

#include "generate/scheduler.h"
#include "generate/step_runner.h"

namespace kiln::generate {

/// Runs the jobs of one generator together. It has a thread for as long as it has work, and any
/// other thread may give it more.
class Engine {
 public:
  /// `device` is a GPU's number, or kHost.
  Engine(const StepCompiler& steps, Backend& backend, int device);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Ends the work of every engine for good. No engine's thread must still run when the process
  /// unloads its libraries.
  static void stop_all();

  /// Refuses a job that could never fit. The results go to its outbox.
  void submit(const std::shared_ptr<Job>& job);

  /// The pages that sequences held at the start of the latest step, or zero when it is idle.
  int64_t held_pages() const { return held_pages_; }

 private:
  /// Those of the process.
  struct Registry;
  static Registry& registry();

  void note_sizes(const StepInterface& step);
  void fit_to_memory(Job& job) const;
  /// A forked child has none.
  bool has_thread() const { return thread_owner_ == getpid(); }
  void stop();
  void free_cache_if_idle();

  // The rest is for the engine's thread.

  void work();
  /// Takes in the new jobs. False if there is nothing left to do, and the thread must then end.
  bool has_work();
  void step();
  void choose_runner();
  int64_t token_budget() const;
  /// The most of these units that the KV cache may have.
  int64_t share_of_memory(CacheUnit unit) const;
  int64_t grow_cache(CacheUnit unit, int64_t count);
  void wait_for_memory();
  void complete_oldest();
  void accept_tokens(const Batch::Entry& entry, const Extents& sampled);
  void advance_beam(const Batch::Entry& entry);
  void recover(const std::exception_ptr& error);
  void fail_job(Job& job, const std::exception_ptr& error);

  const StepCompiler& steps_;
  Backend& backend_;
  CacheAllowance allowance_;
  std::atomic<int64_t> page_bytes_ = 0, least_state_bytes_ = 0, held_pages_ = 0;
  std::atomic<bool> is_stopping_ = false;

  std::mutex mutex_;  ///< For these three.
  std::condition_variable has_stopped_;
  std::vector<std::shared_ptr<Job>> new_jobs_;
  pid_t thread_owner_ = 0;  ///< The process in which its thread runs, if it has one.

  Scheduler scheduler_;
  std::vector<Batch>
      in_flight_;  ///< The oldest first. It outlives the runner, which may still use it.
  std::optional<StepRunner> runner_;
  bool has_remade_pool_ = false;     ///< Since the last step.
  int64_t most_tokens_ = INT64_MAX;  ///< Of a step, once a larger one has run out of memory.
  int64_t promised_pages_ = 0;  ///< For a sequence that has found too few, with all others evicted.
};

}  // namespace kiln::generate
