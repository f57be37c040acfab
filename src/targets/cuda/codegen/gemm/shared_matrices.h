#pragma once

#include "targets/cuda/codegen/gpu.h"

namespace kiln::cuda {

/// Where every item of a batch multiplies each of its heads by the same matrix, as relative
/// position embeddings do, makes the items rows of one GEMM for each head. A batched GEMM has only
/// one batch stride, so it would need copies of both operands. Nothing, if the graph has no such
/// matmul.
std::optional<Graph> fold_batches_into_rows(const Graph& graph, const Gpu& gpu);

}  // namespace kiln::cuda
