#pragma once

#include "kernel/kernel.h"
#include "targets/cuda/codegen/lower.h"

namespace kiln::cuda {

/// A kernel's parameters, and the arguments that its launches pass for them.
struct Parameters {
  std::vector<std::string> declarations, names;
  std::vector<plan::Argument> arguments;

  void add(std::string_view type, const std::string& name, const plan::Argument& argument);
  void add(const std::string& name, const plan::TensorMap& map) {
    add("const GRID_CONSTANT TensorMap", name, map);
  }
  /// Adds each size symbol that `code` names.
  void add_sizes(std::string_view code);
};

/// Adds one step to a plan, noting each buffer that it touches.
class StepBuilder {
 public:
  StepBuilder(const Graph& graph, const DeviceInfo& device, const std::vector<int>& buffer_of,
              plan::Plan& plan, plan::Modules& modules)
      : graph_(graph), device_(device), buffer_of_(buffer_of), plan_(plan), modules_(modules) {}

  plan::Step step;

  const DeviceInfo& device() const { return device_; }

  /// `offset` counts elements.
  plan::Address read(Value stored, const Dim& offset = 0);
  plan::Address write(Value stored);
  plan::Address scratch(const Dim& bytes);
  /// Lets `result` take the place of `operand`, should this step be the last to read it.
  void allow_overwriting(Value operand, Value result);

  /// The inputs of `kernel`, and its fault records.
  Parameters inputs_of(const kernel::Kernel& kernel);

  /// Identical sources are one module.
  int add_module(const std::string& source);

  /// Adds the variant that fills `result` with zeros, where `terms` is zero.
  void clear_if_empty(Value result, const Dim& terms);

 private:
  const Graph& graph_;
  const DeviceInfo& device_;
  const std::vector<int>& buffer_of_;
  plan::Plan& plan_;
  plan::Modules& modules_;
};

// Each kind of group has a file of its own. `can_read` is as in FusionOptions.

void lower_generated(StepBuilder& b, const kernel::Kernel& kernel);

bool matmul_can_read(Value node, int operand, const Layout& layout);
void lower_matmul(StepBuilder& b, const Group& group, const LoweringOptions& options);

void lower_opaque(StepBuilder& b, const Group& group);

void lower_survey(StepBuilder& b, Value node, const kernel::Kernel& bias);

/// Why no attention kernel can run `node`, if none can.
std::optional<std::string> why_no_attention_kernel(Value node, const DeviceInfo& device);
bool attention_can_read(Value node, int operand, const Layout& layout);
/// `bias` stores one value, or none where there is no bias.
void lower_attention(StepBuilder& b, const Group& group, const kernel::Kernel& bias,
                     const LoweringOptions& options);

}  // namespace kiln::cuda
