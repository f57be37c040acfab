// A float32 matmul on the tensor cores. cuBLASLt does without those, and wins only on a few tiles.

#include "targets/cuda/codegen/gemm/fp32_launch.h"

namespace kiln::cuda {
namespace {

struct Fp32Gemm final : KernelFamily {
  bool takes_device_sizes() const override { return true; }
  bool serves(Value node) const override { return node->is<op::MatMul>(); }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (Refusal reason = why_no_fp32_kernel(node->inputs[0]->dtype(), gpu)) return reason;
    if (rows_of(node) * node->dim(-1) != node->type.count()) return "it is batched";
    return why_no_own_gemm(node, gpu);
  }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    if (operand >= 2) return is_plain_row(node, operand, view);
    const auto matrices = as_tma_matrices(node, operand, view);
    return matrices && (operand == 1 || !matrices->is_column_major);
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    GemmCall call = connect_gemm(b, *op.anchor);
    call.result = b.write(op.anchor->node);
    return {fp32_variant(b, call, maps_of(call))};
  }
};

}  // namespace

const KernelFamily& fp32_gemm_family() { return instance_of<Fp32Gemm>(); }

}  // namespace kiln::cuda
