#pragma once

#include "program/program.h"
#include "tools/comparison.h"

namespace kiln {

struct VerifyOptions {
  std::optional<double> rtol, atol, rms_tolerance;
  bool uses_double = false;
};

struct Verdict {
  std::string output;
  Comparison comparison;
  std::optional<double> rms_tolerance;  ///< If the relative error was judged.
  bool passed = false;
  std::string mismatch;  ///< Of the shapes, which then leaves nothing to compare.
};

/// Compares each output of `program` with that of `ref`, by the rules of docs/driver.md.
std::vector<Verdict> verify_program(const Program& program, const NamedData& inputs,
                                    const VerifyOptions& options);

}  // namespace kiln
