#pragma once

#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/gemm/tilings.h"

/// A convolution as an implicit GEMM, whose A operand TMA gathers from the image.
namespace kiln::cuda {

/// Whether a convolution is one, as its operands lie. Its windows may yet be beyond TMA.
bool is_implicit_gemm(Value node);
/// Whether TMA can read such a node's image in place.
bool tma_can_read_image(Value node, const StridedView& view);

/// With the buffers of the image, the weights and the bias. Notes the step's flops, too.
std::pair<GemmProblem, OperandMaps> connect_implicit_gemm(StepBuilder& b, const Anchor& anchor);

}  // namespace kiln::cuda
