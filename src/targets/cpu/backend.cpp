#include "targets/cpu/backend.h"

#include <mutex>

#include "support/lru_cache.h"
#include "support/machine.h"
#include "targets/cpu/executable.h"

namespace kiln::cpu {
namespace {

/// What one run at a time needs.
struct CpuContext {
  static constexpr size_t kMostBindings = 256;

  explicit CpuContext(const Budget& budget) : workspace(budget) {}

  Workspace workspace;
  LruCache<Extents, plan::Binding> bindings{kMostBindings};
  Extents key;  ///< The sizes, and then the executable.
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(PassSet passes, int threads, const Budget& of_program, Arithmetic arithmetic)
      : Backend(of_program),
        passes_(std::move(passes)),
        threads_(threads),
        arithmetic_(arithmetic) {}

  std::unique_ptr<Session> open(std::optional<void*>) override {
    return std::make_unique<CpuSession>(*this);
  }

  void keep_largest_size() override {
    const std::scoped_lock lock(mutex_);
    first_arena_ = largest_arena_;
  }

  void trim() override {
    const std::scoped_lock lock(mutex_);
    idle_.clear();
    first_arena_ = largest_arena_ = 0;
  }

 private:
  std::shared_ptr<const Executable> build(const Graph& graph, bool checks_overflow) override {
    Team team(threads_);
    Arithmetic arithmetic = arithmetic_;
    arithmetic.checks_overflow = checks_overflow;
    return std::make_shared<CpuExecutable>(graph, passes_, arithmetic, budget, weights, team);
  }

  class CpuSession final : public Session {
   public:
    explicit CpuSession(CpuBackend& backend)
        : Session(backend.budget), backend_(backend), context_(backend.take_context()) {
      context_->workspace.overflowed = false;
    }
    ~CpuSession() override { backend_.give_back(std::move(context_)); }

    void run(const std::shared_ptr<const Executable>& executable, SizeValues sizes,
             const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) override {
      const auto& own = dynamic_cast<const CpuExecutable&>(*executable);
      auto& [workspace, bindings, key] = *context_;
      key.assign(sizes.begin(), sizes.end());
      key.push_back(own.serial);
      const plan::Binding& binding =
          bindings.get(key, [&] { return plan::bind(own.lowered.plan, sizes); });
      workspace.place(own.lowered.plan, binding, inputs, outputs);
      for (const auto& [buffer, data] : own.weights)
        workspace.buffers[buffer] = static_cast<char*>(data.get());
      Team team(backend_.threads_);
      if (own.has_overflowed_weights) workspace.overflowed = true;
      workspace.run(own.lowered, binding, outputs, team, this);
    }

    bool take_overflow() override { return context_->workspace.overflowed.exchange(false); }

   private:
    CpuBackend& backend_;
    std::unique_ptr<CpuContext> context_;
  };

  std::unique_ptr<CpuContext> take_context() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) {
      auto context = std::make_unique<CpuContext>(budget);
      if (first_arena_ > 0) context->workspace.reserve(first_arena_);
      return context;
    }
    std::unique_ptr<CpuContext> context = std::move(idle_.back());
    idle_.pop_back();
    return context;
  }

  void give_back(std::unique_ptr<CpuContext> context) {
    const std::scoped_lock lock(mutex_);
    largest_arena_ = std::max(largest_arena_, context->workspace.bytes());
    try {
      idle_.push_back(std::move(context));
    } catch (const std::bad_alloc&) {
      context.reset();  // A destructor calls this.
    }
  }

  PassSet passes_;
  int threads_;
  Arithmetic arithmetic_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<CpuContext>> idle_;
  int64_t first_arena_ = 0, largest_arena_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const PassSet& passes, int threads, const Budget& budget,
                                      Arithmetic arithmetic) {
  vector_kernels();  // A bad choice of them is reported now.
  return std::make_unique<CpuBackend>(passes, threads > 0 ? threads : usable_cores(), budget,
                                      arithmetic);
}

std::string describe_processor() {
  return fmt::format("{} usable cores, {}", usable_cores(), vector_kernels().name);
}

}  // namespace kiln::cpu
