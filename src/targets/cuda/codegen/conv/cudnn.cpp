// A convolution of floats on up to three axes, by cuDNN. It fuses nothing.

#include "support/algorithm.h"
#include "targets/cuda/codegen/conv/shaping.h"
#include "targets/cuda/codegen/gemm/fp32_launch.h"
#include "targets/cuda/codegen/generated.h"

namespace kiln::cuda {
namespace {

Call fill_with_bias(StepBuilder& b, Value result, Value bias) {
  using namespace kernel;
  const Dim place = Dim::index(0, result->type.count());
  const Kernel filling{
      .columns = {place},
      .inputs = {bias},
      .instructions = {{Load{0, remainder(place, result->dim(-1))}, result->dtype()}},
      .stores = {{result, 0, place, false}}};
  return launch_together(b, {b.connect(filling)});
}

struct Cudnn final : KernelFamily {
  static bool is_exact_float32(Value node, const Gpu& gpu) {
    return node->inputs[0]->dtype() == DType::F32 && !gpu.options.allows_tf32;
  }

  /// On the tensor cores no estimate prefers it to our kernel, so there it is compiled only to be
  /// raced.
  Role role(Value node, const Gpu& gpu) const override {
    return gpu.options.tunes || is_exact_float32(node, gpu) ? Role::General : Role::Fallback;
  }

  bool is_library() const override { return true; }

  bool serves(Value node) const override { return node->is<op::Conv>(); }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    const DType dtype = node->inputs[0]->dtype();
    if (gpu.forces_ours()) return "our own kernels were asked for";
    if (!gpu.has_cudnn) return "cuDNN is not installed, or the pass use_cudnn is off";
    if ((!is_narrow_float(dtype) && dtype != DType::F32) || node->dtype() != dtype ||
        !gpu.libraries_take(dtype))
      return "it has no kernel for these types";
    if (node->conv()->pads_weights) return "it cannot tell padding from the weights";
    return why_no_window_kernel(node, 3);
  }

  Value lay_out(Builder& b, Value node) const override {
    WindowedNode conv(b, node, 0);
    if (conv.is_matmul()) return nullptr;
    for (int axis = 0; axis < conv.axes(); ++axis) {
      if (!conv.is_padded_evenly(axis)) conv.pad(axis, conv.reach(axis));
    }
    // Its kernels for groups in a volume round their sums before they add them to a bias.
    const bool rounds_early = conv.operands.bias && conv.groups > 1 && conv.axes() == 3;
    if (node->dtype() != DType::F32 && !rounds_early) return conv.add_conv(node->dtype());
    return conv.add_conv_with_later_bias();
  }

  bool is_laid_out(Value node) const override {
    const WindowGeometry windows(node, 0);
    const auto is_even = [&](int axis) { return windows.is_padded_evenly(axis); };
    return has_k_major_filters(node) && std::ranges::all_of(sequence(0, windows.axes()), is_even);
  }

  static Dim time_of(Value node, const Gpu& gpu) {
    // In float32 it wins on none of ResNet-50's layers even at batch 1, so it is left only the tiny
    // ones. This is its time for 36 tiles' worth of results, in the time of our kernel's tiles.
    constexpr int kSlowness = 32, kRows = 36;
    const DType dtype = node->dtype();
    const Dim m = product(sublist(node->shape(), 0, node->rank() - 1));
    if (!is_exact_float32(node, gpu))
      return library_time({dtype, dtype, true, 1, m, node->dim(-1), terms_per_sum(node)}, gpu);
    const Dim tile_time = fp32_tile_time(node->inputs[1]->dim(-2), product(taps_of(node)));
    return gpu.costs.launch +
           ceil_div(ceil_div(kSlowness * m * node->dim(-1), kFp32Block) * tile_time,
                    kRows * gpu.sms);
  }

  /// The sums start from the bias, so that they are rounded only once.
  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const Anchor& anchor = *op.anchor;
    const Value node = anchor.node;
    const ProductOperands operands = ProductOperands::of(node);
    const Shape filters = select(operands.weights->shape(), operands.weights->type.layout);
    const ConvolutionCall call{node->dtype(),
                               b.gpu().options.allows_tf32,
                               sliding_of(node),
                               {b.read(anchor.operands[0].base), operands.input->shape()},
                               {b.read(anchor.operands[1].base), filters},
                               {b.write(node), node->shape()},
                               operands.bias != nullptr};
    if (b.step.flops == 0) count_flops(b, {node});
    const Call start = operands.bias ? fill_with_bias(b, node, anchor.view_of(operands.bias).base)
                                     : ClearCall{call.result.address.buffer};
    Variants all;
    // cuDNN takes no empty image, whose windows are all padding.
    const Dim pixels = operands.input->type.count();
    const Guards is_empty = {{pixels, 0, "the size of the image"}};
    if (may_hold(is_empty)) all.push_back({"empty", is_empty, 0, {start}});
    all.push_back({"library",
                   {{1, pixels, "the least size of an image"}},
                   time_of(node, b.gpu()),
                   operands.bias ? std::vector<Call>{start, call} : std::vector<Call>{call}});
    return all;
  }
};

}  // namespace

const KernelFamily& cudnn_family() { return instance_of<Cudnn>(); }

}  // namespace kiln::cuda
