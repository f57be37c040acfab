#pragma once

#include "passes/pipeline.h"

namespace kiln::cuda {

struct LoweringOptions {
  PassSet passes;
  bool allows_tf32 = false;
  std::string matmul;            ///< One of matmul_choices(), or empty for whatever is fastest.
  bool tunes = false;            ///< Whether every variant is to be timed, and so must be compiled.
  bool checks_overflow = false;  ///< Of float16.
  /// Whether a row's sums must have the same order at every batch size and length.
  bool batch_invariant = false;
};

/// "library", "ours", "paired", "rows", and the name of each tiling of the wgmma GEMM and of
/// the mma.sync GEMM.
std::vector<std::string> matmul_choices();

}  // namespace kiln::cuda
