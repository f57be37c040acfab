#pragma once

#include <memory>
#include <optional>

#include "ir/graph.h"
#include "support/arithmetic.h"
#include "support/budget.h"
#include "targets/weight_store.h"

/// What a program asks of a target.
namespace kiln {

namespace plan {
struct FinishedStep;
}

/// One step of a run, as a profile shows it.
struct StepTime {
  std::string name;
  std::vector<std::string> origins;
  int launches = 1;
  double milliseconds = 0;
  int64_t flops = 0, bytes = 0;
  /// The device's most flops in a second or, for a step with none, its most bytes. Zero if unknown.
  double ceiling = 0;
  std::string shapes;
  int64_t live_bytes = 0;  ///< Of the results that exist while it runs.
  /// The roofline: the least time that its flops, its bytes and one launch allow. Zero if unknown.
  double roofline_milliseconds = 0;
  std::string remark;  ///< Why no faster kernel family runs it, if that is known.

  void add(const StepTime& more) {
    launches += more.launches;
    milliseconds += more.milliseconds;
    flops += more.flops;
    bytes += more.bytes;
    roofline_milliseconds += more.roofline_milliseconds;
  }
};

/// Asks a session to time each step of each graph that it runs.
struct Profile {
  int repeats = 1;  ///< A time is the mean of this many.
  /// `step` is the same whenever a loop comes round to that step again.
  std::function<void(const void* step, const StepTime&)> note;
};

class Session;

/// Is called after each step of a plan, before the next one starts.
using Watcher = std::function<void(Session&, const plan::FinishedStep&)>;

/// A graph that a backend has compiled. Threads may share it.
class Executable {
 public:
  virtual ~Executable() = default;

  /// Each softmax between two matmuls that a fusing target has left as it is, and why.
  virtual std::vector<std::string> unfused() const { return {}; }
  /// The source text that was generated for it.
  virtual std::vector<std::string> sources() const { return {}; }
};

/// Calls `make` for a tensor of this type if the budget has room, and counts it while it lives.
template <class Make>
Tensor counted(const Budget& budget, DType dtype, const Extents& shape, const Make& make) {
  Budget::Charge charge = budget.charge(checked_multiply(count_of(shape), size_of(dtype)));
  const auto held = std::make_shared<std::pair<Budget::Charge, Tensor>>(std::move(charge), make());
  return {dtype, shape, held->second.bytes(), held, held->second.device()};
}

inline Tensor allocate_on_host(const Budget& budget, DType dtype, const Extents& shape) {
  return counted(budget, dtype, shape, [&] { return Tensor(dtype, shape); });
}

/// Equally spaced runs of a tensor's bytes.
struct Rows {
  const Tensor& tensor;
  int64_t offset, pitch;
};

/// A queue of work, and the memory that it needs. It serves one thread. Its tensors may lie on the
/// host or on its device; those on the host are done with when a call returns.
class Session {
 public:
  explicit Session(const Budget& of_program) : budget(of_program) {}
  virtual ~Session() = default;

  /// Fills `outputs`, which have the types of the graph's at these sizes.
  virtual void run(const std::shared_ptr<const Executable>& executable, SizeValues sizes,
                   const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) = 0;

  // These four suit a target that runs on the host.

  /// On the device, for use within this session.
  virtual Tensor allocate(DType dtype, const Extents& shape) {
    return allocate_on_host(budget, dtype, shape);
  }
  virtual void copy(const Tensor& to, const Tensor& from) {
    from.bytes().copy(to.writable_bytes(), from.bytes().size());
  }
  /// These two need their tensors on the device.
  virtual void clear(const Tensor& tensor) {
    std::fill_n(tensor.writable_bytes(), tensor.bytes().size(), 0);
  }
  virtual void copy_rows(const Rows& to, const Rows& from, int64_t bytes, int64_t count) {
    for (int64_t row = 0; row < count && bytes > 0; ++row)
      from.tensor.bytes().copy(to.tensor.writable_bytes() + to.offset + row * to.pitch, bytes,
                               from.offset + row * from.pitch);
  }

  /// Throws if a bad index was met. Waits for all the work, unless the stream is the caller's.
  virtual void finish() {}
  /// The same, but it always waits.
  virtual void wait() {}
  /// The same for only the work that came before a mark, whose number is small.
  virtual void mark(int /*number*/) {}
  virtual void await_mark(int /*number*/) {}

  /// Whether a graph that was compiled with checks has met a float16 overflow, in the work that is
  /// done by now and since the last call.
  virtual bool take_overflow() = 0;

  /// A GPU's number, or kHost.
  virtual int device() const { return kHost; }
  /// The GPU's stream, for the work of others.
  virtual void* stream() { return nullptr; }
  /// Calls `body` with the device made current for this thread.
  virtual void with_device(const std::function<void()>& body) { body(); }
  /// The milliseconds that the work of `enqueue` takes by the device's clock, if it has one.
  virtual std::optional<double> time(const std::function<void()>& /*enqueue*/) { return {}; }

  Tensor on_host(const Tensor& tensor) {
    return tensor.is_on_host() ? tensor : filled(Tensor(tensor.dtype(), tensor.shape()), tensor);
  }
  Tensor on_device(const Tensor& tensor) {
    if (tensor.device() == device()) return tensor;
    return filled(allocate(tensor.dtype(), tensor.shape()), tensor);
  }
  Tensor filled(const Tensor& to, const Tensor& from) {
    copy(to, from);
    return to;
  }

  const Budget& budget;
  const Profile* profile = nullptr;
  std::vector<Watcher> watchers;
};

/// One program's hold on a target. Threads may share it; it must outlive its sessions.
class Backend {
 public:
  explicit Backend(Budget of_program) : budget(std::move(of_program)) {}
  virtual ~Backend() = default;

  std::shared_ptr<const Executable> compile(const Graph& graph) { return build(graph, false); }
  /// The same with checks, which Session::take_overflow() reports.
  std::shared_ptr<const Executable> compile_checked(const Graph& graph) {
    return build(graph, true);
  }
  /// With a `stream`, the session queues its work there.
  virtual std::unique_ptr<Session> open(std::optional<void*> stream) = 0;
  /// On the device, for the caller to keep.
  virtual Tensor allocate(DType dtype, const Extents& shape) {
    return allocate_on_host(budget, dtype, shape);
  }

  /// Of the device's memory, at this moment. Nothing, for a target that uses the host's.
  virtual std::optional<int64_t> free_bytes() const { return std::nullopt; }

  /// From now on, a new session starts with as much memory as any has needed so far.
  virtual void keep_largest_size() {}
  /// Frees what no open session holds, and forgets that size.
  virtual void trim() {}

  /// Those that were neither saved nor in the cache.
  virtual int kernels_compiled() const { return 0; }
  int64_t peak_bytes() const { return budget.peak_bytes(); }

  const Budget budget;

 protected:
  WeightStore weights;

 private:
  virtual std::shared_ptr<const Executable> build(const Graph& graph, bool checks_overflow) = 0;
};

}  // namespace kiln
