// Any matmul of floats, on kernels/gemm/simt_gemm.cuh. It stands in for cuBLASLt, and like that it
// fuses nothing but a bias.

#include "support/algorithm.h"
#include "targets/cuda/codegen/gemm/packed_weights.h"
#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

struct SimtGemm final : KernelFamily {
  Role role(Value, const Gpu&) const override { return Role::Fallback; }
  bool takes_device_sizes() const override { return true; }

  bool serves(Value node) const override {
    return node->is<op::MatMul>() && is_float(node->dtype());
  }

  /// Batch invariance rules out the library, and only wgmma has another kernel for float32.
  bool is_superseded(Value node, const Gpu& gpu) const override {
    return (gpu.features.wgmma || !gpu.options.batch_invariant) &&
           gpu.libraries_take(node->inputs[0]->dtype()) && gpu.has_cublas;
  }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    return operand < 2 ? as_matrices(node, operand, view).has_value()
                       : is_plain_row(node, operand, view);
  }

  static Variant variant_for(StepBuilder& b, const GemmCall& call, int block) {
    constexpr int kThreads = 256;
    // In a nanosecond, an SM loads the operands for so many rows or columns of one term, or does so
    // many multiplications.
    constexpr int kLoads = 10, kMultiplications = 150;
    KernelConfig config("gemm/simt_gemm");
    config.set_type("Element", call.operand_type)
        .set_type("Result", call.result_type)
        .set_int("BLOCK", block)
        .set_bool("A_IS_K_MAJOR", !call.a.is_column_major)
        .set_bool("B_IS_K_MAJOR", call.b.is_column_major)
        .set_bool("HAS_BIAS", call.bias.has_value());
    Parameters parameters;
    const auto connect = [&](const std::string& name, const GemmOperand& operand) {
      parameters.add(pointer_to_const(call.operand_type), name, operand.address);
      parameters.add("i64", name + "_pitch", operand.leading_stride);
      parameters.add("i64", name + "_batch", operand.batch_stride);
    };
    connect("a", call.a);
    connect("b", call.b);
    const std::string bias =
        parameters.add_optional(pointer_to_const(call.result_type), "bias", call.bias);
    parameters.add(pointer_to(call.result_type), "result", call.result);
    parameters.add("i64", "n", call.n);
    parameters.add("i64", "k", call.k);
    const std::string batch = parameters.spell_early(call.batch);
    const std::string body = fmt::format(
        "  Kernel::run({{a, a_pitch, a_batch}}, {{b, b_pitch, b_batch}}, {}, result, "
        "{{{}, {}, n, k}});\n",
        bias, batch, parameters.spell_early(call.m));

    const Gpu& gpu = b.gpu();
    const Dim tiles = call.batch * ceil_div(call.m, block) * ceil_div(call.n, block);
    const int term_time = block * block / kMultiplications + 2 * block / kLoads;
    return {
        fmt::format("simt{}", block),
        {{tiles, INT32_MAX, "the number of tiles"}},
        gpu.costs.launch + ceil_div(tiles, gpu.sms) * (call.k * term_time + gpu.costs.dram_latency),
        {b.launch(config, parameters, {"simt_gemm_kernel", body, tiles, kThreads})}};
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    GemmCall call = connect_gemm(b, *op.anchor);
    call.result = b.write(op.anchor->node);
    const Variant unpacking = unpack_weights(b, *op.anchor, call);
    // A thread has no registers for 64 sums of float64.
    const auto blocks = call.operand_type == DType::F64 ? std::vector{64} : std::vector{128, 64};
    return mapped(blocks, [&](int x) { return followed_by(unpacking, variant_for(b, call, x)); });
  }
};

}  // namespace

const KernelFamily& simt_gemm_family() { return instance_of<SimtGemm>(); }

}  // namespace kiln::cuda
