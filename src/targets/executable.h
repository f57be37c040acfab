#pragma once

#include <memory>
#include <optional>

#include "ir/dim.h"
#include "model/tensor.h"

namespace kiln {

/// One step of a run, as a profile shows it.
struct StepTime {
  std::string name;
  std::vector<std::string> origins;
  int launches = 1;
  double milliseconds = 0;
  int64_t flops = 0, bytes = 0;
  /// The device's most flops in a second or, for a step with none, its most bytes. Zero if unknown.
  double ceiling = 0;
};

/// What a target holds to run at one set of sizes. It serves one thread.
class Run {
 public:
  virtual ~Run() = default;

  virtual void upload(const std::vector<Tensor>& inputs) = 0;
  /// Returns once the outputs are ready on the device. May be repeated.
  virtual void execute() = 0;
  virtual std::vector<Tensor> download() = 0;

  /// Milliseconds to a run, of `count` back to back, by the device's clock if it has one.
  virtual std::optional<double> time_replays(int /*count*/) { return std::nullopt; }
  /// The mean of `count` runs.
  virtual std::vector<StepTime> time_steps(int count) = 0;
  /// Of weights, activations and workspaces.
  virtual int64_t peak_bytes() const = 0;
};

/// A graph that a target has compiled. Threads may share it; it must outlive its runs.
class Executable {
 public:
  virtual ~Executable() = default;

  virtual std::unique_ptr<Run> prepare(SizeValues sizes) const = 0;
  /// Those that were not found in the cache.
  virtual int kernels_compiled() const { return 0; }
  /// Each softmax between two matmuls that a fusing target has left as it is, and why.
  virtual std::vector<std::string> unfused() const { return {}; }
};

}  // namespace kiln
