#pragma once

#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/gemm/prologue.h"
#include "targets/cuda/codegen/gemm/tilings.h"

/// The launches of kernels/gemm/wgmma_gemm.cuh, for a matmul or a convolution, and those of
/// kernels/conv/back_to_back.cuh.
namespace kiln::cuda {

/// One variant for each tiling that is worth compiling. This adds to `problem` what the op's
/// epilogue and prologue need.
Variants wgmma_variants(StepBuilder& b, const FusedOp& op, GemmProblem problem,
                        const OperandMaps& maps, const std::optional<Prologue>& prologue = {});

}  // namespace kiln::cuda
