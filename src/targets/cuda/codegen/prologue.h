#pragma once

#include "targets/cuda/codegen/step_builder.h"

namespace kiln::cuda {

/// A pointwise kernel that a matmul can run on its first operand once that is in shared memory, as
/// a batch norm and an activation are. It reads one matrix, and all else by the column alone.
class Prologue {
 public:
  /// Only where that is faster than a launch of its own.
  static std::optional<Prologue> of(const kernel::Kernel& kernel, const Group& head);

  /// What the matmul fetches in place of its operand.
  plan::Matrix source(StepBuilder& b) const;
  /// The body of a function of `tile`. Adds what it needs to `parameters`.
  std::string code(StepBuilder& b, Parameters& parameters) const;
  /// The kernel as a launch of its own.
  plan::KernelCall launch_apart(StepBuilder& b) const;

 private:
  const kernel::Kernel* kernel_ = nullptr;
  int input_ = -1;  // The matrix.
  int64_t offset_ = 0, pitch_ = 0;
};

}  // namespace kiln::cuda
