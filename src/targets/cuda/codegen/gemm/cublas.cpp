// Any matmul of floats, by cuBLASLt. It fuses nothing but a bias.

#include "targets/cuda/codegen/gemm/fp32_launch.h"
#include "targets/cuda/codegen/gemm/packed_weights.h"

namespace kiln::cuda {
namespace {

struct Cublas final : KernelFamily {
  Role role(Value, const Gpu& gpu) const override {
    return gpu.forces_ours() ? Role::Fallback : Role::General;
  }

  bool is_library() const override { return true; }

  bool serves(Value node) const override {
    return node->is<op::MatMul>() && is_float(node->dtype());
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (!gpu.libraries_take(node->inputs[0]->dtype())) return "cuBLASLt lacks this type here";
    return gpu.has_cublas ? Refusal() : "cuBLASLt is not installed, or our kernels were asked for";
  }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    return operand < 2 ? as_matrices(node, operand, view).has_value()
                       : is_plain_row(node, operand, view);
  }

  static Dim time_of(const GemmCall& call, Value node, const Gpu& gpu) {
    // In float32 it does without the tensor cores. This many rows of a tile take it as long as a
    // whole tile takes our kernel.
    constexpr int kFp32Rows = 36;
    if (!call.n.is_constant() || !call.k.is_constant())
      return gpu.costs.library_launch + ceil_div(node->type.bytes(), gpu.costs.dram_bytes);
    if (call.operand_type != DType::F32 || call.allows_tf32) return library_time(call, gpu);
    return gpu.costs.launch +
           ceil_div(call.batch * call.m * ceil_div(call.n, kFp32Block) * fp32_tile_time(call.k, 1),
                    kFp32Rows * gpu.sms);
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    GemmCall call = connect_gemm(b, *op.anchor);
    call.result = b.write(op.anchor->node);
    const Variant unpacking = unpack_weights(b, *op.anchor, call);
    const Guards has_terms = {{1, call.k, "the least K"}};
    return {followed_by(unpacking,
                        {"library", has_terms, time_of(call, op.anchor->node, b.gpu()), {call}})};
  }
};

}  // namespace

const KernelFamily& cublas_family() { return instance_of<Cublas>(); }

}  // namespace kiln::cuda
