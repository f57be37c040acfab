#pragma once

#include "generate/step.h"
#include "program/overflow.h"

namespace kiln::generate {

/// A DecoderStep on a target.
struct CompiledStep {
  StepInterface step;
  std::shared_ptr<const Executable> executable;
  bool checks_overflow = false;
  std::optional<Probe> probe;  ///< In the place of the executable, after an overflow.
};

/// Compiles the step of a decoder, and again whenever float16 has overflowed in it. Threads may
/// share it.
class StepCompiler {
 public:
  StepCompiler(std::shared_ptr<const onnx::Model> decoder, const CompileOptions& options,
               Backend& backend);

  /// With all the nodes wide that are known to overflow.
  std::shared_ptr<const CompiledStep> latest() const;
  /// In float32, with a probe.
  std::shared_ptr<const CompiledStep> measuring() const;
  WideNodes& wide_nodes() const { return wide_nodes_; }

 private:
  std::shared_ptr<const CompiledStep> compile(const CompileOptions& options, bool measures) const;

  std::shared_ptr<const onnx::Model> decoder_;
  Backend& backend_;
  mutable WideNodes wide_nodes_;
  mutable std::mutex mutex_;
  mutable CompileOptions options_;  ///< With the wide nodes of the latest.
  mutable std::shared_ptr<const CompiledStep> latest_, measuring_;
};

}  // namespace kiln::generate
