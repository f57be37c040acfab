#pragma once

namespace kiln::cpu {

/// What the options ask of the kernels' rounding.
struct Arithmetic {
  bool checks_overflow = false;  ///< Of float16.
  bool allows_bf16 = false;      ///< Whether attention may round the operands of its GEMMs to that.
  /// Whether a row's sums must have the same order at every batch size and length.
  bool batch_invariant = false;
};

}  // namespace kiln::cpu
