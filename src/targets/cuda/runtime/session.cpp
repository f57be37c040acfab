#include "targets/cuda/runtime/session.h"

#include <utility>

#include "plan/watching.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/runtime/executable.h"
#include "targets/cuda/runtime/pacer.h"

namespace kiln::cuda {
namespace {

DevicePointer address_of(const Tensor& tensor) {
  return reinterpret_cast<DevicePointer>(tensor.bytes().data());
}

/// Others are copied through the arena. Kernels move up to 16 bytes at a time.
bool is_used_in_place(const Tensor& tensor) {
  return !tensor.is_on_host() && tensor.count() > 0 && address_of(tensor) % 16 == 0;
}

double ceiling_of(const plan::Step& step, const DeviceInfo& device) {
  if (step.flops == 0) return device.bytes_per_second;
  return device.features().flops_per_clock / step.flop_cost * device.sms * device.clock_hertz;
}

double roofline_of(const StepTime& step, const DeviceInfo& device) {
  if (device.bytes_per_second == 0 || step.ceiling == 0) return 0;
  const double seconds = std::max(static_cast<double>(step.bytes) / device.bytes_per_second,
                                  static_cast<double>(step.flops) / step.ceiling);
  return 1e3 * seconds + 1e-6 * device.costs().launch;
}

class GpuSession final : public Session {
 public:
  GpuSession(const DeviceInfo& device, const Budget& of_program, std::unique_ptr<Context> context,
             std::optional<void*> stream, std::function<void(std::unique_ptr<Context>)> give_back)
      : Session(of_program),
        device_(device),
        context_(std::move(context)),
        stream_(context_->stream()),
        is_borrowed_(stream.has_value()),
        give_back_(std::move(give_back)) {
    stream_.acquire(stream);
    context_->take_overflow();  // An earlier session may have left one that it had no use for.
  }

  GpuSession(const GpuSession&) = delete;
  GpuSession& operator=(const GpuSession&) = delete;

  ~GpuSession() override {
    try {
      if (unchecked_) {
        stream_.synchronize();
        check_faults();
      }
      stream_.release();
      give_back_(std::move(context_));
    } catch (const std::exception&) {
      context_.reset();
    }
  }

  void run(const std::shared_ptr<const Executable>& executable, SizeValues sizes,
           const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) override {
    const auto& own = dynamic_cast<const GpuExecutable&>(*executable);
    const std::vector<int> buffers = joined(own.inputs, own.outputs);
    const auto tensor = [&](size_t i) -> const Tensor& {
      return i < inputs.size() ? inputs[i] : outputs[i - inputs.size()];
    };
    Extents key;
    key.reserve(2 + sizes.size() + buffers.size());
    key.push_back(own.serial);
    key.push_back(is_borrowed_);
    key.insert(key.end(), sizes.begin(), sizes.end());
    for (size_t i = 0; i < buffers.size(); ++i) key.push_back(is_used_in_place(tensor(i)));

    const auto bind = [&](const Choices& choices) {
      std::vector<bool> outside(own.plan.buffers.size());
      for (size_t i = 0; i < buffers.size(); ++i) outside[buffers[i]] = is_used_in_place(tensor(i));
      for (const auto& [buffer, address] : own.weight_buffers) outside[buffer] = true;
      return BoundPlan(own.plan, own.kernels, sizes, outside,
                       {own.options.overlaps, own.options.records, is_borrowed_}, choices);
    };
    const auto feed = [&](BoundPlan& bound) {
      std::vector<DevicePointer>& places = bound.frame.buffers;
      for (const auto& [buffer, address] : own.weight_buffers) places[buffer] = address;
      for (size_t i = 0; i < buffers.size(); ++i) {
        if (is_used_in_place(tensor(i))) {
          places[buffers[i]] = address_of(tensor(i));
        } else if (own.is_read[buffers[i]] && i < inputs.size()) {
          copy_in(places[buffers[i]], inputs[i]);
        }
      }
    };
    const auto trial = [&](const Choices& choices) {
      BoundPlan bound = bind(choices);
      context_->place(bound);
      feed(bound);
      return time_trial(bound);
    };

    // Another binding would read the records of faults as its own.
    if (key != last_key_) await_faults();
    BoundPlan& bound = context_->find_or_bind(key, [&] {
      return bind(own.tuner ? own.tuner->choose(own.plan, sizes, trial) : Choices());
    });
    last_key_ = std::move(key);
    last_executable_ = executable;
    feed(bound);
    has_overflowed_weights_ |= own.has_overflowed_weights;
    if (!own.plan.faults.empty()) unchecked_ = &bound;
    watchers.empty() ? pacer_.enqueue(bound) : watch_steps(bound);
    if (profile) time_steps(bound);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!is_used_in_place(outputs[i])) copy_out(outputs[i], bound.frame.buffers[own.outputs[i]]);
    }
  }

  Tensor allocate(DType dtype, const Extents& shape) override {
    return tensor_in(context_->recycler().take(checked_multiply(count_of(shape), size_of(dtype))),
                     device_, dtype, shape);
  }

  void copy(const Tensor& to, const Tensor& from) override {
    if (!to.is_on_host()) return copy_in(address_of(to), from);
    if (!from.is_on_host()) return copy_out(to, address_of(from));
    std::ranges::copy(from.bytes(), to.writable_bytes());
  }

  void clear(const Tensor& tensor) override {
    if (tensor.count() > 0) stream_.clear(address_of(tensor), std::ssize(tensor.bytes()));
  }

  void copy_rows(const Rows& to, const Rows& from, int64_t bytes, int64_t count) override {
    const DevicePointer target = address_of(to.tensor) + to.offset,
                        source = address_of(from.tensor) + from.offset;
    if (bytes == 0 || count == 0) return;
    count == 1 ? stream_.copy(target, source, bytes)
               : stream_.copy_rows(target, to.pitch, source, from.pitch, bytes, count);
  }

  void finish() override {
    if (!is_borrowed_) stream_.synchronize();
    await_faults();
  }

  void wait() override {
    stream_.synchronize();
    check_faults();
  }

  bool take_overflow() override {
    const bool in_kernels = context_->take_overflow();
    return std::exchange(has_overflowed_weights_, false) || in_kernels;
  }

  void mark(int number) override { stream_.mark(kFirstFreeMark + number); }

  void await_mark(int number) override {
    stream_.await_mark(kFirstFreeMark + number);
    if (unchecked_) context_->check_faults(*unchecked_);
  }

  int device() const override { return device_.number; }
  void* stream() override { return stream_.handle(); }
  void with_device(const std::function<void()>& body) override { stream_.with_device(body); }

  std::optional<double> time(const std::function<void()>& enqueue) override {
    stream_.mark(kFirstFreeMark);
    enqueue();
    stream_.mark(kFirstFreeMark + 1);
    stream_.synchronize();
    return stream_.milliseconds_between(kFirstFreeMark, kFirstFreeMark + 1);
  }

 private:
  void copy_in(DevicePointer to, const Tensor& from) {
    if (from.count() == 0) return;
    from.is_on_host() ? stream_.upload(to, from.bytes())
                      : stream_.copy(to, address_of(from), std::ssize(from.bytes()));
  }

  void copy_out(const Tensor& to, DevicePointer from) {
    if (to.count() == 0) return;
    if (!to.is_on_host()) return stream_.copy(address_of(to), from, std::ssize(to.bytes()));
    stream_.download(to.writable_bytes(), from, std::ssize(to.bytes()));
    check_faults();  // The host must not act on what a bad index has spoilt.
  }

  void await_faults() {
    if (unchecked_) is_borrowed_ ? stream_.await_mark(kFaultMark) : stream_.synchronize();
    check_faults();
  }

  void check_faults() {
    if (const BoundPlan* bound = std::exchange(unchecked_, nullptr)) context_->check_faults(*bound);
  }

  /// The least of a few samples. The second run is the first that is a graph.
  double time_trial(BoundPlan& bound) {
    constexpr int kSamples = 3;
    constexpr double kSampleMilliseconds = 1.5;
    const auto mean_of = [&](int runs) {
      bound.enqueue(stream_);  // The device must not wait for the host.
      const auto enqueue_all = [&] {
        for (int run = 0; run < runs; ++run) bound.enqueue(stream_);
      };
      return time(enqueue_all).value_or(0) / runs;
    };
    bound.enqueue(stream_);
    double least = mean_of(1);
    context_->check_faults(bound);
    const int runs = static_cast<int>(kSampleMilliseconds / std::max(least, 0.02));
    for (int sample = 1; sample < kSamples; ++sample) least = std::min(least, mean_of(runs + 1));
    return least;
  }

  void watch_steps(BoundPlan& bound) {
    const plan::Plan& plan = bound.plan();
    const auto address_of = [&](int buffer) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return reinterpret_cast<const void*>(bound.frame.buffers[buffer]);
    };
    for (int i = 0; i < std::ssize(plan.steps); ++i) {
      bound.enqueue_step(stream_, i);
      stream_.synchronize();
      context_->check_faults(bound);
      for (const Watcher& watch : watchers)
        watch(*this, {plan, plan.steps[i], bound.frame.sizes, device(), address_of});
    }
  }

  void time_steps(BoundPlan& bound) {
    const std::vector<plan::Step>& all = bound.plan().steps;
    const Extents live = plan::live_bytes(bound.plan(), bound.frame.sizes);
    std::vector<int> steps;
    std::vector<StepTime> times;
    for (int i = 0; i < std::ssize(all); ++i) {
      const int launches = stream_.record([&] { bound.enqueue_step(stream_, i); })->launches();
      if (launches == 0) continue;
      steps.push_back(i);
      times.push_back({all[i].name, all[i].origins, launches, 0, bound.frame(all[i].flops),
                       bound.frame(all[i].bytes), ceiling_of(all[i], device_),
                       plan::describe_shapes(bound.plan(), all[i], bound.frame.sizes), live[i]});
      times.back().roofline_milliseconds = roofline_of(times.back(), device_);
      times.back().remark = all[i].remark;
    }
    // Inside a graph, the gaps between marks hold no time of the host's.
    const auto marked = stream_.record([&] {
      stream_.mark(kFirstFreeMark);
      for (int i = 0; i < std::ssize(steps); ++i) {
        bound.enqueue_step(stream_, steps[i]);
        stream_.mark(kFirstFreeMark + i + 1);
      }
    });
    for (int repeat = 0; repeat < profile->repeats; ++repeat) {
      stream_.replay(*marked);
      stream_.synchronize();
      for (int i = 0; i < std::ssize(steps); ++i)
        times[i].milliseconds +=
            stream_.milliseconds_between(kFirstFreeMark + i, kFirstFreeMark + i + 1) /
            profile->repeats;
    }
    for (size_t i = 0; i < steps.size(); ++i) profile->note(&all[steps[i]], times[i]);
  }

  const DeviceInfo& device_;
  std::unique_ptr<Context> context_;
  Stream& stream_;
  Pacer pacer_{stream_, device_};
  bool is_borrowed_;
  std::function<void(std::unique_ptr<Context>)> give_back_;
  bool has_overflowed_weights_ = false;
  Extents last_key_;
  std::shared_ptr<const Executable> last_executable_;
  const BoundPlan* unchecked_ = nullptr;  ///< It has run, and may have met a bad index.
};

}  // namespace

std::unique_ptr<Session> open_session(const DeviceInfo& device, const Budget& budget,
                                      std::unique_ptr<Context> context, std::optional<void*> stream,
                                      std::function<void(std::unique_ptr<Context>)> give_back) {
  return std::make_unique<GpuSession>(device, budget, std::move(context), stream,
                                      std::move(give_back));
}

Tensor tensor_in(const Allocation& memory, const DeviceInfo& device, DType dtype,
                 const Extents& shape) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return Tensor::at(reinterpret_cast<void*>(memory.address), device.number, dtype, shape,
                    memory.owner);
}

}  // namespace kiln::cuda
