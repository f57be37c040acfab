#pragma once

#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/gemm/prologue.h"

/// The launches of kernels/gemm/mma_gemm.cuh, for a matmul or a convolution.
namespace kiln::cuda {

/// Why the kernel should not multiply the operands of this product.
Refusal why_no_mma_kernel(Value product, const Gpu& gpu);

/// These two give one variant for each tiling that is worth compiling.
Variants mma_matmul_variants(StepBuilder& b, const FusedOp& op, const GemmCall& call,
                             const std::optional<Prologue>& prologue);
Variants mma_convolution_variants(StepBuilder& b, const FusedOp& op);

}  // namespace kiln::cuda
