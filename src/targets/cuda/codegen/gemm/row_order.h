#pragma once

#include "targets/cuda/codegen/gpu.h"

namespace kiln::cuda {

/// PyTorch's MultiheadAttention swaps the batch with the length before its projections, and swaps
/// them back after. A GEMM takes its rows in any order, so this moves such a swap from its operand,
/// where it needs a copy, to its result. Nothing, if the graph has no such matmul.
std::optional<Graph> multiply_rows_as_they_lie(const Graph& graph, const Gpu& gpu);

}  // namespace kiln::cuda
