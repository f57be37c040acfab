// A convolution in int8, FP8, 16 bits or TF32, as an implicit GEMM on kernels/gemm/wgmma_gemm.cuh.
// With the 1 x 1 convolution after it, it is the back-to-back GEMM of
// kernels/conv/back_to_back.cuh.

#include <utility>

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/codegen/conv/im2col.h"
#include "targets/cuda/codegen/conv/pairs.h"
#include "targets/cuda/codegen/conv/shaping.h"
#include "targets/cuda/codegen/gemm/wgmma_launch.h"

namespace kiln::cuda {
namespace {

/// Joins neighbouring groups, with zeros between them, until each fills a tile and a K tile.
void widen_groups(WindowedNode& conv) {
  constexpr int kNarrowestTile = 32;
  Builder& b = conv.b;
  Value& weights = conv.operands.weights;
  const int size = size_of(conv.operands.input->dtype());
  const int64_t filters = weights->dim(3).offset() / conv.groups;
  const auto suffices = [&](int count) {
    const int64_t bytes = count * conv.channels() * size;
    return conv.groups % count == 0 && count * filters % kNarrowestTile == 0 && bytes % 16 == 0 &&
           bytes >= shared_layout::WgmmaGemm::K_TILE_BYTES;
  };
  int count = 1;
  while (count < conv.groups && !suffices(count)) ++count;
  if (count == 1) return;
  conv.groups /= count;
  const Shape shape = {product(conv.taps), count, conv.channels(), conv.groups, count, filters};
  const Value is_own = b.apply(ScalarOp::Equal, {b.line(shape, 1), b.line(shape, 4)});
  const Value spread =
      b.apply(ScalarOp::Select, {is_own, b.reshape(weights, collapsed(shape, {1})), -0.0});
  weights = b.reshape(spread, joined(conv.taps, {count * conv.channels(), weights->dim(3)}));
}

/// Copies the image with its padding, and with channels that are a multiple of `unit`. Where they
/// are fewer, it is a space-to-depth too: each block of a stride's pixels becomes one pixel, and
/// the windows slide by one.
void pack_image(WindowedNode& conv, int unit) {
  Builder& b = conv.b;
  Value& image = conv.operands.input;
  Value& weights = conv.operands.weights;
  Shape block = {1, 1}, blocks = block;
  for (const int axis : {0, 1}) {
    if (conv.channels() < unit && conv.sliding.dilations[axis] == 1)
      block[axis] = std::exchange(conv.sliding.strides[axis], 1);
    if (remainder(conv.taps[axis], block[axis]) != 0) conv.allow_zero_padding();
    conv.taps[axis] = ceil_div(conv.taps[axis], block[axis]);
    weights = b.pad(weights, axis, conv.taps[axis] * block[axis], -0.0);
    blocks[axis] = conv.reach(axis);
    conv.pad(axis, blocks[axis] * block[axis]);
  }
  // No vector spans two lines of a block, which keeps the copy's arithmetic short.
  const int vector = std::min(unit, 8);
  const int64_t channels =
      round_up(conv.channels(), std::lcm(vector / std::gcd(vector, block[1].offset()),
                                         unit / std::gcd(unit, product(block).offset())));
  const Dim depth = product(block) * channels, images = image->dim(0), filters = weights->dim(3);
  image = b.reshape(b.pad(image, 3, channels, 0),
                    {images, blocks[0], block[0], blocks[1], block[1], channels});
  image = b.reshape(b.move_axis(image, 2, 3), {images, blocks[0], blocks[1], depth});
  weights = b.reshape(b.pad(weights, 2, channels, 0),
                      {conv.taps[0], block[0], conv.taps[1], block[1], channels, filters});
  weights = b.reshape(b.move_axis(weights, 1, 2), joined(conv.taps, {depth, filters}));
  conv.pixels = sublist(image->shape(), 1, 3);
}

struct ImplicitGemm final : KernelFamily {
  /// The sums that a zero point is multiplied by are a quantised convolution, perhaps depthwise.
  bool serves(Value node) const override {
    return node->conv() && (is_gemm(node) || node->is_quantised());
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (gpu.forced == Forced::Library) return "the library was asked for";
    if (Refusal reason = why_no_wgmma_kernel(node, gpu)) return reason;
    if (Refusal reason = why_no_window_kernel(node, 2)) return reason;
    // lay_out() may not fail for a quantised convolution, which has no other family.
    if (node->is_quantised() && !WindowGeometry(node, 0).suits_tma())
      return "TMA cannot walk its windows";
    return std::nullopt;
  }

  Value lay_out(Builder& b, Value node) const override {
    WindowedNode conv(b, node, 0);
    const int unit = 16 / size_of(node->inputs[0]->dtype());
    // Even groups that are not joined may end within a K tile, which then reads on into the next.
    if (conv.groups > 1) conv.allow_zero_padding();
    widen_groups(conv);
    if (conv.channels() % unit != 0) {
      pack_image(conv, unit);
    } else if (conv.operands.padding) {
      conv.pad_where_needed();
    }
    if (conv.is_matmul() && !conv.pads_weights) {
      Value& weights = conv.operands.weights;
      weights = b.transpose(b.squeeze(b.move_axis(weights, 3, 0), {1, 2}));
      return conv.add(matmul_for(node), node->dtype());
    }
    return conv.suits_tma() ? conv.add_conv(node->dtype()) : nullptr;
  }

  bool is_laid_out(Value node) const override { return is_implicit_gemm(node); }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    return KernelFamily::can_read(node, operand, view) ||
           (operand == 0 && tma_can_read_image(node, view));
  }

  bool takes_residual(Value) const override { return true; }

  bool takes_epilogue(const Anchor&, const FusedEpilogue& epilogue, bool,
                      const Gpu&) const override {
    return epilogue.map && epilogue.map->reads_only_its_own();
  }

  /// The gain is in running the first GEMM while the second waits for memory, so that must be wide.
  bool can_pair(const FusedOp& producer, const FusedOp& consumer, const Gpu& gpu) const override {
    constexpr int kMostFilters = 128;  // What fits in registers.
    const Value conv = producer.anchor->node;
    const int64_t middle = conv->dim(-1).offset();
    return is_pointwise_pair(producer, consumer, gpu) && conv->conv()->groups == 1 &&
           middle <= kMostFilters && consumer.anchor->node->dim(-1).offset() >= 2 * middle;
  }

  /// With few rows, two kernels keep more SMs busy than the one does.
  bool always_pairs(const Gpu& gpu) const override { return gpu.forced == Forced::Pair; }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const auto [problem, maps] = connect_implicit_gemm(b, *op.anchor);
    return wgmma_variants(b, op, problem, maps);
  }

  Variants pair_variants(StepBuilder& b, const FusedOp& op) const override {
    const Value second = op.anchor->node;
    auto [problem, maps] = connect_implicit_gemm(b, *op.producer->anchor);
    problem.middle = static_cast<int>(std::exchange(problem.call.n, second->dim(-1)).offset());
    problem.call.bias = read_row(b, *op.anchor, ProductOperands::of(second).bias);
    count_flops(b, {op.producer->anchor->node, second});
    return wgmma_variants(b, op, problem, maps);
  }
};

}  // namespace

const KernelFamily& implicit_gemm_family() { return instance_of<ImplicitGemm>(); }

}  // namespace kiln::cuda
