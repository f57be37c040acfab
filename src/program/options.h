#pragma once

#include <map>

#include "passes/pipeline.h"

namespace kiln {

enum class Target : uint8_t { Ref, Gpu };

std::string_view name_of(Target target);

enum class Precision : uint8_t {
  AsWritten,
  Tf32,
  Fp16,
  Bf16,
  Double,  ///< For checking: every float but the inputs, outputs included, is float64.
};

struct CompileOptions {
  Target target = Target::Ref;
  Precision precision = Precision::AsWritten;
  PassSet passes;
  std::map<std::string, int64_t> fixed_dims;  ///< By label.
};

struct TargetChoice {
  Target target;
  std::string reason;
};

/// The target that was asked for, or else the best usable one. Starts CUDA if it may be needed, and
/// throws SystemError if a GPU was asked for and none is usable.
TargetChoice choose_target(std::optional<Target> wanted);

}  // namespace kiln
