#pragma once

#include "kernel/kernel.h"

namespace kiln::cuda {

/// The axes of a score_mod's terms. Each is also the number of its variable in their kernel.
enum TermAxis : uint8_t { kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis };

/// Finds along which axes terms vary, before the graph is cut into kernels. Their shapes do not
/// show it, as exporters spell out even a padding mask for every query.
class TermVariation {
 public:
  explicit TermVariation(const Graph& graph);

  /// For some of the terms of an attention in that graph.
  std::vector<bool> of(Value attention, const Values& terms) const;

 private:
  std::vector<bool> is_stored_;
};

}  // namespace kiln::cuda
