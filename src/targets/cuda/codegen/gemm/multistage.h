#pragma once

#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/gemm/packed_weights.h"

namespace kiln::cuda {

/// What the kernels for few rows take alike. They prefetch up to this much of the next weights.
constexpr int kMostPrefetchedBytes = 8 << 20;
KernelConfig few_rows_config(std::string_view kernel, const Anchor& anchor,
                             const WeightColumns& weights, const Epilogue& epilogue);
/// Of kernels/gemm/paired_columns.cuh.
int64_t paired_tiles_of(const WeightColumns& weights, const Epilogue& epilogue);

/// A launch of kernels/gemm/multistage.cuh that fills the device at this many rows, with no guards.
Variant multistage_variant(StepBuilder& b, const Anchor& anchor, const WeightColumns& weights,
                           const Epilogue& epilogue, int rows);

}  // namespace kiln::cuda
