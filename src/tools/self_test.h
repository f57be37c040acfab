#pragma once

#include "program/options.h"

/// Checks the GPU's kernel families against `ref`, on the GPU that is present.
namespace kiln {

/// A small graph that leads to certain kernels.
struct KernelCheck {
  std::string name;
  /// As text, with fixed sizes. Its inputs and its constants `value=...` get random values.
  std::string graph;
  std::string remedy;  ///< The flag that avoids those kernels.
  std::string matmul;  ///< As `--use matmul=` takes it.
  Precision precision = Precision::AsWritten;
};

/// Between them they reach every family that a GPU has. Where it lacks one, they check what runs in
/// its place.
std::vector<KernelCheck> kernel_checks();

struct CheckResult {
  double relative_error = 0;
  std::string failure;  ///< Empty if it has passed.
};

std::vector<CheckResult> run_checks(const std::vector<KernelCheck>& checks);

}  // namespace kiln
