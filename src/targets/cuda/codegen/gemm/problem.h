#pragma once

#include "targets/cuda/codegen/family.h"

/// What the GEMM families share: a matmul as matrices, and those as tensor maps.
namespace kiln::cuda {

/// An operand of a matmul as a batch of matrices, if it is one. Its address has no buffer yet.
std::optional<GemmOperand> as_matrices(Value matmul, int operand, const StridedView& view);
/// The same, if TMA can read it too.
std::optional<GemmOperand> as_tma_matrices(Value matmul, int operand, const StridedView& view);
/// Whether a bias or a scale is a contiguous row.
bool is_plain_row(Value matmul, int operand, const StridedView& view);

/// The M of a matmul. Against one matrix, all the leading axes are rows.
Dim rows_of(Value matmul);

/// Why the tensor cores cannot multiply the operands of a matmul or a convolution.
Refusal why_no_tensor_cores(Value product, const Gpu& gpu);
/// Why none of our GEMM kernels can run a matmul, whatever its type.
Refusal why_no_own_gemm(Value matmul, const Gpu& gpu);

/// With offsets, but no buffers yet. Packed weights are described as they lie once unpacked.
GemmCall describe_gemm(const Anchor& anchor, const Gpu& gpu);
/// With the buffers of A, B and the bias. Notes the step's flops, too.
GemmCall connect_gemm(StepBuilder& b, const Anchor& anchor);
/// The address of a product's bias or scale, if it has that.
std::optional<Address> read_row(StepBuilder& b, const Anchor& anchor, Value operand);
/// Adds the parameters of a kernel's ColumnOperands, and returns its members.
std::string connect_scale_and_bias(StepBuilder& b, const Anchor& anchor, const GemmCall& call,
                                   Parameters& parameters);

/// Notes the flops of a matmul or a convolution for profiles. A pair calls it for each of its two.
void count_flops(StepBuilder& b, const std::vector<Value>& products);

/// How a kernel finds its operands. Each tiling adds its own boxes.
struct OperandMaps {
  TensorMap a, b;
  /// For an implicit GEMM: the filter, and the members of the kernel's Im2col.
  Shape taps = {1, 1};
  op::Sliding sliding = {{}, {1, 1}, {1, 1}};
  Shape im2col;
};

OperandMaps maps_of(const GemmCall& call);
bool is_batched(const GemmCall& call, const GemmOperand& operand);

/// Sets FILTER, STRIDE and DILATION, for D, H and W. Windows of two axes have 1 for each of D's.
void set_filter(KernelConfig& config, const Shape& taps, const op::Sliding& sliding);

/// Adds the parameters of a kernel's NextWeights, and returns that argument.
std::string connect_next_weights(StepBuilder& b, const Anchor& anchor, int64_t most_bytes,
                                 Parameters& parameters);

/// What cuBLASLt or cuDNN takes on the tensor cores, for fixed N and K.
Dim library_time(const GemmCall& call, const Gpu& gpu);

}  // namespace kiln::cuda
