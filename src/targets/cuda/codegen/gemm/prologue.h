#pragma once

#include "targets/cuda/codegen/step_builder.h"

namespace kiln::cuda {

/// A pointwise kernel that a tensor core GEMM can run on A once that is in shared memory, as
/// a batch norm and an activation are. It reads one matrix, and all else by the column alone.
class Prologue {
 public:
  /// Only where that is faster than a launch of its own.
  static std::optional<Prologue> of(const kernel::Kernel& kernel, const Anchor& anchor);

  /// What the GEMM loads in place of A.
  GemmOperand source(StepBuilder& b) const;
  /// A lambda that takes a Kernel::OperandFragment. Adds what it needs to `parameters`.
  std::string lambda(StepBuilder& b, Parameters& parameters) const;

 private:
  const kernel::Kernel* kernel_ = nullptr;
  int input_ = -1;  // The matrix.
  int64_t offset_ = 0, pitch_ = 0;
};

}  // namespace kiln::cuda
