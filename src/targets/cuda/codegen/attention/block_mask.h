#pragma once

#include "targets/cuda/codegen/gpu.h"

namespace kiln::cuda {

/// Gives attentions the op::BlockMask of their masks, so that their kernels can skip the blocks
/// that are hidden, and need not evaluate those that are zero. This works for a mask of any form,
/// and layers that share a mask share its block mask. Nothing, if no attention has terms.
std::optional<Graph> add_block_masks(const Graph& graph, const Gpu& gpu);

}  // namespace kiln::cuda
