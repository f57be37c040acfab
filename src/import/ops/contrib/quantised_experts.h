#pragma once

#include "import/ops/nn/grouped_matmul.h"

namespace kiln {

/// The weights of one of QMoE's projections, numbered from 1 as its inputs are. `depth` is the
/// length of the rows that they meet.
GroupedWeights quantised_experts(NodeContext& n, int projection, int64_t depth);

}  // namespace kiln
