#include "targets/cuda/runtime/backend.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "support/arithmetic.h"
#include "targets/cuda/runtime/calibration.h"
#include "targets/cuda/runtime/executable.h"
#include "targets/cuda/runtime/session.h"

namespace kiln::cuda {
namespace {

class GpuBackend final : public Backend {
 public:
  GpuBackend(const std::shared_ptr<Device>& device, LoweringOptions options,
             const Budget& of_program, BlobStore& store)
      : Backend(of_program), device_(device), options_(std::move(options)), store_(store) {}

  std::unique_ptr<Session> open(std::optional<void*> stream) override {
    device_->require_usable(stream);
    return open_session(device_->info(), budget, take_context(), stream,
                        [this](std::unique_ptr<Context> context) {
                          const std::scoped_lock lock(mutex_);
                          largest_arena_ = std::max(largest_arena_, context->arena_bytes());
                          idle_.push_back({std::move(context), std::this_thread::get_id()});
                        });
  }

  Tensor allocate(DType dtype, const Extents& shape) override {
    return tensor_in(allocator_(checked_multiply(count_of(shape), size_of(dtype))), device_->info(),
                     dtype, shape);
  }

  std::optional<int64_t> free_bytes() const override { return device_->free_bytes(); }

  PackingRule packing_rule() const override {
    return cuda::packing_rule(device_->info(), options_);
  }

  void keep_largest_size() override {
    const std::scoped_lock lock(mutex_);
    first_arena_ = largest_arena_;
  }

  void trim() override {
    drop_idle_contexts();
    const std::scoped_lock lock(mutex_);
    first_arena_ = largest_arena_ = 0;
  }

  int kernels_compiled() const override { return kernels_compiled_; }

 private:
  std::shared_ptr<const Executable> build(const Graph& graph, bool checks_overflow) override {
    DeviceInfo info = device_->info();
    const bool has_a_choice = options_.matmul.empty() && !options_.batch_invariant &&
                              std::ranges::any_of(graph.nodes(), &Node::is_product);
    if (has_a_choice) info.calibration = calibration_for(device_, store_);
    const LaunchOptions launching{
        info.features().dependent_launch && options_.passes.has(Pass::OverlapLaunches),
        options_.passes.has(Pass::CudaGraphs)};
    LoweringOptions lowering = options_;
    lowering.checks_overflow = checks_overflow;
    auto executable = std::make_shared<GpuExecutable>(lower(graph, info, lowering), *device_,
                                                      allocator_, store_, weights, launching);
    if (options_.tunes)
      executable->tuner =
          std::make_unique<Tuner>(info.name, executable->modules, executable->blobs);
    kernels_compiled_ += executable->kernels.compiled;
    return executable;
  }

  struct Idle {
    std::unique_ptr<Context> context;
    std::thread::id last_user;
  };

  // A thread keeps to its context, so that all of them warm up together. Otherwise those that only
  // a peak of load needs would go on gathering graphs long after the rest.
  std::unique_ptr<Context> take_context() {
    std::unique_lock lock(mutex_);
    std::unique_ptr<Context> context;
    if (!idle_.empty()) {
      const auto chosen = std::ranges::find(idle_.begin(), idle_.end() - 1,
                                            std::this_thread::get_id(), &Idle::last_user);
      context = std::move(chosen->context);
      idle_.erase(chosen);
    }
    const int64_t arena_bytes = first_arena_;
    lock.unlock();
    if (!context) context = std::make_unique<Context>(*device_, allocator_, contexts_);
    if (context->arena_bytes() == 0) context->reserve_arena(arena_bytes);
    return context;
  }

  bool drop_idle_contexts() {
    std::vector<Idle> dropped;
    const std::scoped_lock lock(mutex_);
    dropped.swap(idle_);
    return !dropped.empty();
  }

  Allocation allocate_or_reclaim(int64_t bytes) {
    try {
      return allocate_within(budget, *device_, bytes);
    } catch (const SystemError&) {
      if (!drop_idle_contexts()) throw;
      return allocate_within(budget, *device_, bytes);
    }
  }

  std::shared_ptr<Device> device_;
  LoweringOptions options_;
  BlobStore& store_;
  Allocator allocator_ = [this](int64_t bytes) { return allocate_or_reclaim(bytes); };
  std::atomic<int> kernels_compiled_ = 0, contexts_ = 0;
  std::mutex mutex_;
  std::vector<Idle> idle_;
  int64_t largest_arena_ = 0, first_arena_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const std::shared_ptr<Device>& device,
                                      const LoweringOptions& options, const Budget& budget,
                                      BlobStore& store) {
  return std::make_unique<GpuBackend>(device, options, budget, store);
}

}  // namespace kiln::cuda
