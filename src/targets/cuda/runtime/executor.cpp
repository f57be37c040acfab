#include "targets/cuda/runtime/executor.h"

#include <mutex>

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/runtime/context.h"

namespace kiln::cuda {
namespace {

using plan::Buffer;

/// The buffers of one kind, in the order of their positions.
std::vector<int> buffers_of(const plan::Plan& plan, Buffer::Kind kind) {
  std::vector<int> buffers = sequence(0, static_cast<int>(plan.buffers.size()));
  std::erase_if(buffers, [&](int buffer) { return plan.buffers[buffer].kind != kind; });
  return buffers;
}

void upload_inputs(Context& context, const BoundPlan& bound, const std::vector<Tensor>& inputs) {
  const std::vector<int> buffers = buffers_of(*bound.plan, Buffer::Input);
  for (size_t i = 0; i < inputs.size(); ++i)
    context.stream().upload(bound.frame.buffers[buffers[i]], inputs[i].bytes());
}

double ceiling_of(const plan::Step& step, const DeviceInfo& device) {
  if (step.flops == 0) return device.bytes_per_second;
  // For 16-bit floats, on one processor in one clock. Other cards vary within an architecture.
  const double narrow = device.capability == 90 ? 4096 : device.capability == 80 ? 2048 : 0;
  return narrow / step.flop_cost * device.processors * device.clock_hertz;
}

/// Makes the weights one at a time, so that only one's sources are ever on the device.
class Weights {
 public:
  Weights(const Resources& resources, const std::vector<PlannedWeight>& weights) {
    int64_t end = 0;
    for (const PlannedWeight& weight : weights) {
      offsets_.push_back(end);
      end += round_up(weight.recipe.outputs[0].bytes().offset(), plan::kAlignment);
    }
    memory_ = resources.device->allocate(std::max(end, plan::kAlignment));
    Context context(resources);
    for (size_t i = 0; i < weights.size(); ++i) make(context, weights[i], address(i));
    context.stream().synchronize();
    peak_bytes_ = memory_.bytes + context.bytes();
  }

  size_t count() const { return offsets_.size(); }
  DevicePointer address(size_t weight) const { return memory_.address + offsets_[weight]; }
  int64_t bytes() const { return memory_.bytes; }
  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  static void make(Context& context, const PlannedWeight& weight, DevicePointer address) {
    const std::vector<plan::Step>& steps = weight.recipe.steps;
    if (std::holds_alternative<plan::CopyCall>(steps[0].variants[0].calls[0]))
      return context.stream().upload(address, weight.sources[0].bytes());
    BoundPlan bound = context.bind(weight.recipe, {}, [&](const Buffer& buffer) {
      return buffer.kind == Buffer::Output ? address : 0;
    });
    upload_inputs(context, bound, weight.sources);
    context.enqueue(bound);
    if (!weight.recipe.faults.empty()) context.finish(bound);
  }

  Allocation memory_;
  Extents offsets_;
  int64_t peak_bytes_ = 0;
};

class ContextPool {
 public:
  explicit ContextPool(const Resources& resources) : resources_(resources) {}

  std::unique_ptr<Context> take() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::make_unique<Context>(resources_);
    std::unique_ptr<Context> context = std::move(idle_.back());
    idle_.pop_back();
    return context;
  }

  void give_back(std::unique_ptr<Context> context) {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(context));
  }

 private:
  const Resources& resources_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Context>> idle_;
};

class GpuRun final : public Run {
 public:
  GpuRun(ContextPool& pool, const plan::Plan& plan, const Weights& weights, SizeValues sizes)
      : pool_(pool), weights_(weights), context_(pool.take()), stream_(context_->stream()) {
    const auto first_weight =
        static_cast<int>(buffers_of(plan, Buffer::Input).size() - weights.count());
    bound_ = &context_->bind_cached(plan, sizes, [&](const Buffer& buffer) {
      return buffer.kind == Buffer::Input && buffer.position >= first_weight
                 ? weights.address(buffer.position - first_weight)
                 : 0;
    });
  }

  GpuRun(const GpuRun&) = delete;
  GpuRun& operator=(const GpuRun&) = delete;

  // A context that was left in the middle of its work is not used again.
  ~GpuRun() override {
    if (is_idle_) pool_.give_back(std::move(context_));
  }

  void upload(const std::vector<Tensor>& inputs) override {
    upload_inputs(*context_, *bound_, inputs);
  }

  void execute() override {
    run([&] { context_->enqueue(*bound_); });
  }

  std::vector<Tensor> download() override {
    return mapped(buffers_of(*bound_->plan, Buffer::Output), [&](int buffer) {
      const Type& type = bound_->plan->outputs[bound_->plan->buffers[buffer].position];
      Tensor output(type.dtype, evaluate(type.shape, bound_->frame.sizes));
      stream_.download(output.writable_bytes(), bound_->frame.buffers[buffer],
                       bound_->frame.bytes[buffer]);
      return output;
    });
  }

  std::optional<double> time_replays(int count) override {
    run([&] {
      stream_.mark(0);
      for (int i = 0; i < count; ++i) context_->enqueue(*bound_);
      stream_.mark(1);
    });
    return stream_.milliseconds_between(0, 1) / count;
  }

  std::vector<StepTime> time_steps(int count) override {
    execute();
    std::vector<int> steps = sequence(0, static_cast<int>(bound_->plan->steps.size()));
    std::erase_if(steps, [&](int step) { return !bound_->binding.variants[step]; });
    std::vector<StepTime> times = mapped(steps, [&](int step) { return describe(step); });
    // Inside a graph, the gaps between marks hold no time of the host's.
    const auto marked = stream_.record([&] {
      stream_.mark(0);
      for (int i = 0; i < std::ssize(steps); ++i)
        context_->enqueue_step(*bound_, steps[i], false), stream_.mark(i + 1);
    });
    for (int repeat = 0; repeat < count; ++repeat) {
      run([&] { stream_.replay(*marked); });
      for (int i = 0; i < std::ssize(steps); ++i)
        times[i].milliseconds += stream_.milliseconds_between(i, i + 1) / count;
    }
    return times;
  }

  int64_t peak_bytes() const override {
    return std::max(weights_.peak_bytes(), weights_.bytes() + context_->bytes());
  }

 private:
  void run(const std::function<void()>& enqueue) {
    is_idle_ = false;
    enqueue();
    stream_.synchronize();
    is_idle_ = true;
    context_->finish(*bound_);
  }

  StepTime describe(int index) {
    const plan::Step& step = bound_->plan->steps[index];
    const int launches =
        stream_.record([&] { context_->enqueue_step(*bound_, index, false); })->launches();
    return {step.name,
            step.origins,
            launches,
            0,
            bound_->frame(step.flops),
            bound_->frame(step.bytes),
            ceiling_of(step, context_->device_info())};
  }

  ContextPool& pool_;
  const Weights& weights_;
  std::unique_ptr<Context> context_;
  Stream& stream_;
  BoundPlan* bound_;
  bool is_idle_ = true;
};

class GpuExecutable final : public Executable {
 public:
  GpuExecutable(Blueprint blueprint, const std::shared_ptr<Device>& device, const PassSet& passes)
      : resources_{device, device->load(blueprint.modules),
                   device->info().can_overlap_launches() && passes.has(Pass::OverlapLaunches),
                   passes.has(Pass::CudaGraphs)},
        plan_(std::move(blueprint.plan)),
        unfused_(std::move(blueprint.unfused)),
        weights_(resources_, blueprint.weights),
        pool_(resources_) {}

  std::unique_ptr<Run> prepare(SizeValues sizes) const override {
    return std::make_unique<GpuRun>(pool_, plan_, weights_, sizes);
  }
  int kernels_compiled() const override { return resources_.kernels.compiled; }
  std::vector<std::string> unfused() const override { return unfused_; }

 private:
  Resources resources_;
  plan::Plan plan_;
  std::vector<std::string> unfused_;
  Weights weights_;
  mutable ContextPool pool_;
};

}  // namespace

std::unique_ptr<Executable> compile(const Graph& optimised, const std::shared_ptr<Device>& device,
                                    const LoweringOptions& options) {
  return std::make_unique<GpuExecutable>(lower(optimised, device->info(), options), device,
                                         options.passes);
}

}  // namespace kiln::cuda
