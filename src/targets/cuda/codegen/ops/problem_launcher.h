#pragma once

#include "targets/cuda/codegen/family.h"

namespace kiln::cuda {

/// Launches a template of kernels/ops. Its functions all take one struct, Problem, whose members
/// are added here in their order.
class ProblemLauncher {
 public:
  /// With no members yet. The Config gets THREADS, and Element and Number for `dtype`.
  ProblemLauncher(StepBuilder& b, std::string_view kernel, int threads, DType dtype);

  /// The operands, and then the result.
  void add_tensors(const Anchor& anchor);
  void add(std::string_view type, const Argument& argument);
  void add_temporary(const Dim& bytes) { add("void*", b_.temporary(bytes)); }
  void add_numbers(const std::vector<Argument>& numbers);
  /// Gives the Config a function combine(a, b).
  void set_combine(Reducer reducer);

  struct Function {
    std::string_view name;
    Dim blocks, rounds = 1;
  };
  /// Launches them in turn. Its time is that of the launches, and of moving each tensor once.
  Variant variant(const std::vector<Function>& functions) const;

  KernelConfig config;

 private:
  StepBuilder& b_;
  std::string_view name_;
  int threads_;
  Parameters parameters_;
  Dim bytes_;
};

}  // namespace kiln::cuda
