#pragma once

#include "targets/cuda/codegen/gpu.h"

namespace kiln::cuda {

/// Where several items of a batch are multiplied by the same matrix, makes them rows of one GEMM.
/// Relative position embeddings have one for each head, and multi-query attention one for each
/// item. A batched GEMM has only one batch stride, so it would need a copy of each repetition.
/// Nothing, if the graph has no such matmul.
std::optional<Graph> fold_batches_into_rows(const Graph& graph, const Gpu& gpu);

}  // namespace kiln::cuda
