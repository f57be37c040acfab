#pragma once

#include "targets/cuda/codegen/step_builder.h"

namespace kiln::cuda {

/// The bias of an attention as a type that kernels call with (batch, head, query, key).
struct BiasFunctor {
  /// `bias` stores one value, or none where there is no bias.
  BiasFunctor(StepBuilder& b, const kernel::Kernel& bias, const Dim& queries);

  bool varies_by_query, reads_memory;
  Parameters captures;     ///< What it must be built from.
  std::string definition;  ///< Of Bias and BIAS_VARIES_BY_QUERY.
  std::string instance;
};

}  // namespace kiln::cuda
