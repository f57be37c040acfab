#pragma once

#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/prologue.h"
#include "targets/cuda/codegen/tilings.h"

namespace kiln::cuda {

/// As in FusionOptions.
bool matmul_can_read(Value node, int operand, const Layout& layout);

/// Whether the device and the options allow any of our kernels on the tensor cores.
bool allows_wgmma(const DeviceInfo& device, const LoweringOptions& options);

/// Whether our kernel for 8 bits, 16 bits and TF32 may be used on this type.
bool wgmma_takes(DType dtype, const DeviceInfo& device, const LoweringOptions& options);

/// Whether a matmul has the fixed columns and depth that our kernels need.
bool has_fixed_matrix(Value node);

/// A matmul of levels has no other kernel to fall back on. This gives it operands that ours can
/// read. The second keeps its shape, but lies column by column, which only this target knows.
Value lay_out_levels(Builder& b, Value node);

/// What an operation on these operands costs beside one on 16-bit floats.
double flop_cost_of(DType dtype, const LoweringOptions& options);

/// Whether it takes a node of this kind, type and size.
bool suits_wgmma(Value node, const DeviceInfo& device, const LoweringOptions& options);

/// Whether it can read the operands as they lie, too.
bool fits_wgmma(const Group& group, const DeviceInfo& device, const LoweringOptions& options);

struct MatMulStep {
  const kernel::Bundle& bundle;
  Value next_weights = nullptr;  ///< Of the matmul after this one.
};

/// Adds the parameters of a kernel's Ahead, and returns that argument.
std::string connect_ahead(StepBuilder& b, const MatMulStep& step, int64_t most_bytes,
                          Parameters& parameters);

/// With offsets, but no buffers yet.
plan::MatMulCall describe_matmul(const Group& group, const LoweringOptions& options);
void lower_matmul(StepBuilder& b, const MatMulStep& step, const LoweringOptions& options);

/// For a convolution that legalise_windows() has left to the tensor cores or to cuDNN.
bool convolution_can_read(Value node, int operand, const Layout& layout);
void lower_convolution(StepBuilder& b, const MatMulStep& step, const LoweringOptions& options);

/// As in BundlingOptions.
bool can_pair(const kernel::Bundle& first, const kernel::Bundle& second, const DeviceInfo& device,
              const LoweringOptions& options);
void lower_pair(StepBuilder& b, const MatMulStep& step, const LoweringOptions& options);

/// How the kernel finds its operands. Each tiling adds its own boxes.
struct OperandMaps {
  plan::TensorMap a, b;
  /// If `a` is an image: its constants, as windows.cuh needs them, and its Windows.
  std::string sliding;
  Shape windows;
};

OperandMaps maps_of(const plan::MatMulCall& call);

/// Adds our kernel for exact float32, which has no epilogue.
void add_float_variant(StepBuilder& b, const plan::MatMulCall& call, OperandMaps maps);
/// What the libraries cost beside it.
Dim cublas_float_cost(const plan::MatMulCall& call);
Dim cudnn_float_cost(const plan::MatMulCall& call);

/// Adds the variant that runs a pair which a convolution leads as one launch.
void add_paired_kernel(StepBuilder& b, const kernel::Bundle& pair, const LoweringOptions& options);

/// All that surrounds the main loop.
struct Surroundings {
  OperandMaps maps;
  std::optional<Prologue> prologue;
  const Epilogue& epilogue;
};

/// One variant for each tiling that is worth compiling.
void add_wgmma_variants(StepBuilder& b, const MatMulStep& step, const Product& product,
                        const Surroundings& around, const LoweringOptions& options);

/// Whether a matmul of this kind may have the kernels for few rows, and whether it has them.
bool streams_weights(Value node, const DeviceInfo& device, const LoweringOptions& options);
bool can_stream(const Group& head, const DeviceInfo& device, const LoweringOptions& options);
/// Whether those can run `maker`, such as a norm, for each row of their first operand.
bool can_stage(const kernel::Kernel& maker, const Group& head, const DeviceInfo& device);
/// `first` is the bundle's prologue as a launch of its own.
void add_row_variants(StepBuilder& b, const MatMulStep& step, const plan::MatMulCall& call,
                      const Epilogue& epilogue, const std::optional<plan::KernelCall>& first);
/// Writes packed weights where `call` reads its second operand.
plan::KernelCall launch_unpacking(StepBuilder& b, const Group& head, const plan::MatMulCall& call);

/// Puts a launch first, which makes a buffer that only some variants need.
void begin_with(plan::Variant& variant, const plan::KernelCall& launch, int buffer);

}  // namespace kiln::cuda
