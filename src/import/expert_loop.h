#pragma once

#include "import/node_matcher.h"

namespace kiln {

/// If `last` ends a loop over experts that tracing has unrolled, the nodes that can replace it.
/// Otherwise none.
std::vector<onnx::ModelNode> match_expert_loop(const NodeMatcher& m, const onnx::ModelNode& last);

}  // namespace kiln
