#pragma once

#include "plan/builder.h"
#include "targets/cuda/codegen/gpu.h"
#include "targets/cuda/codegen/kernel_config.h"
#include "targets/cuda/codegen/parameters.h"
#include "targets/cuda/plan/launch_plan.h"

namespace kiln::cuda {

/// A generated kernel with its inputs and outputs.
struct Connected {
  const kernel::Kernel* kernel;
  Parameters parameters;
};

/// A __global__ function, and how it is launched.
struct Entry {
  std::string name, body;
  Dim blocks;
  int threads;
  int shared_bytes = 0;
  int blocks_per_sm = 1;  ///< The least that its registers must allow. Zero leaves that to ptxas.
  int cluster = 1;
  Dim rounds = 1;
};

/// One instance of a kernel template, and its launch.
struct Instantiation {
  KernelConfig config;
  Parameters parameters;
  Entry entry;
};

/// Whether only the device knows how much of a node there is to compute.
bool has_device_size(Value node);

/// Whether a node is a matmul, or a convolution that mixes channels.
bool is_gemm(Value node);
/// The second operand of an anchor that is a GEMM, if that is a weight. Otherwise null.
Value weights_of(const Anchor& anchor);

/// Builds a plan whose steps are launches.
class StepBuilder : public plan::PlanBuilder {
 public:
  StepBuilder(const Graph& graph, const std::vector<bool>& is_stored, const Gpu& gpu,
              Modules& modules);

  const Gpu& gpu() const { return gpu_; }
  /// How many shapes of weights the graph's products have, up to 50. Each has its own kernels.
  int kinds_of_layer() const { return kinds_of_layer_; }

  /// Those of the next GEMM after the launch in hand, which that may prefetch. Or null.
  Value next_weights = nullptr;

  /// The inputs of `kernel`, the numbers that it is passed, and its fault records.
  Parameters inputs_of(const kernel::Kernel& kernel, Value except = nullptr);
  /// Those and its outputs.
  Connected connect(const kernel::Kernel& kernel, Value except = nullptr);

  /// Memory for this step alone. It is reserved only for the variants that use it.
  Address temporary(const Dim& bytes);
  /// Treats a value so, because no other step sees it.
  void hide(Value stored);
  /// Whether the step just before this one writes a value.
  bool is_newly_written(Value stored) const;
  /// For a value that the step reads only after it has written it.
  void forget_read(Value stored);

  /// The serpentine order: adds the parameter `backwards`, which is set unless the last launch went
  /// backwards too. Returns its name.
  std::string add_direction(Parameters& parameters);
  /// Makes the launches so far the last ones. The end of a step does that too.
  void turn_around();

  /// Makes one module of entries that share their parameters, and come after `declarations`.
  /// Identical sources are one module.
  std::vector<Call> launch_all(const std::string& declarations, const Parameters& parameters,
                               const std::vector<Entry>& entries);
  Call launch(const KernelConfig& config, const Parameters& parameters, const Entry& entry) {
    return launch_all(config.source(entry.threads), parameters, {entry})[0];
  }
  /// For instances of one template, whose entries have different names. A few may share a module.
  std::vector<Call> launch_each(const std::vector<Instantiation>& instances);

  /// Lets an address of this step lie so many bytes before its buffer.
  void require_margin(const Dim& bytes);

  void end_step_with(Variants variants);
  LaunchPlan finish_launches() &&;

 private:
  Call call_of(int module, const Entry& entry, const Parameters& parameters);
  Address locate(const Dim& device_size);

  const Gpu& gpu_;
  Modules& modules_;
  int kinds_of_layer_;
  std::vector<Variants> variants_;
  std::vector<int> temporaries_;  // Of the step in hand.
  bool goes_backwards_ = false, went_backwards_ = true;
};

}  // namespace kiln::cuda
