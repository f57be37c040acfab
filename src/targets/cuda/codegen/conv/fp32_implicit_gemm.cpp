// A float32 convolution without groups, as an implicit GEMM on kernels/gemm/fp32_gemm.cuh.

#include "support/arithmetic.h"
#include "targets/cuda/codegen/conv/im2col.h"
#include "targets/cuda/codegen/conv/shaping.h"
#include "targets/cuda/codegen/gemm/fp32_launch.h"

namespace kiln::cuda {
namespace {

struct Fp32ImplicitGemm final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::Conv>() && is_gemm(node); }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (gpu.forced == Forced::Library) return "the library was asked for";
    if (Refusal reason = why_no_fp32_kernel(node->inputs[0]->dtype(), gpu)) return reason;
    if (node->conv()->groups != 1) return "it has groups";
    if (Refusal reason = why_no_window_kernel(node, 3)) return reason;
    // An image that gets more channels is copied with its padding, which may bring it within reach.
    if (node->inputs[0]->dim(-1).offset() % 4 == 0 && !WindowGeometry(node, 0).suits_tma())
      return std::string(kBeyondTma);
    return std::nullopt;
  }

  /// Channels are added to the image and the weights alike, so no zero weight meets a real pixel.
  Value lay_out(Builder& b, Value node) const override {
    WindowedNode conv(b, node, 0);
    if (conv.is_matmul()) return nullptr;
    if (const int64_t channels = round_up(conv.channels(), 4); channels != conv.channels()) {
      conv.pad_where_needed();
      conv.operands.input = b.pad(conv.operands.input, conv.axes() + 1, channels, 0);
      conv.operands.weights = b.pad(conv.operands.weights, conv.axes(), channels, 0);
    }
    return conv.suits_tma() ? conv.add_conv_with_later_bias() : nullptr;
  }

  bool is_laid_out(Value node) const override {
    return is_implicit_gemm(node) && WindowGeometry(node, 0).suits_tma();
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    auto [problem, maps] = connect_implicit_gemm(b, *op.anchor);
    problem.call.result = b.write(op.anchor->node);
    return {fp32_variant(b, problem.call, maps)};
  }
};

}  // namespace

const KernelFamily& fp32_implicit_gemm_family() { return instance_of<Fp32ImplicitGemm>(); }

}  // namespace kiln::cuda
