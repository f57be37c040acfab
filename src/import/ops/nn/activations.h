#pragma once

#include "ir/formula.h"

namespace kiln {

/// ONNX's activation with this name, where a fused operator names one. Its attributes come in their
/// usual order, and any that are left out have their defaults.
Formula activate(const Formula& x, const std::string& name, const std::vector<float>& attributes);

/// The gated activation of com.microsoft's SwiGLU and of its mixtures of experts.
struct ClampedSwiglu {
  double alpha = 1, beta = 0;
  std::optional<float> limit;

  /// swish(min(gate, limit)) * (clamp(up, -limit, limit) + beta)
  Formula operator()(const Formula& gate, const Formula& up) const;
  /// The same, with the limit on the gate's swish instead.
  Formula limiting_afterwards(const Formula& gate, const Formula& up) const;
};

}  // namespace kiln
