// A convolution in int8, FP8, 16 bits or TF32, as an implicit GEMM. It makes two families:
// kernels/gemm/wgmma_gemm.cuh where the device has wgmma, and otherwise kernels/gemm/mma_gemm.cuh.
// With the 1 x 1 convolution after it, the first is the back-to-back GEMM of
// kernels/conv/back_to_back.cuh.

#include <utility>

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/codegen/conv/im2col.h"
#include "targets/cuda/codegen/conv/pairs.h"
#include "targets/cuda/codegen/conv/shaping.h"
#include "targets/cuda/codegen/gemm/mma_launch.h"
#include "targets/cuda/codegen/gemm/wgmma_launch.h"

namespace kiln::cuda {
namespace {

/// How many neighbouring groups to join, so that the tiles and the K tiles have the least to do.
/// Each group must start at a whole vector of channels and of filters.
int groups_to_join(const WindowedNode& conv) {
  // A tile that is narrower than this waits for A, and so is hardly faster.
  constexpr int64_t kNarrowestTile = 64;
  constexpr int kTileStep = 32, kVector = 8;
  const int64_t bytes = conv.channels() * size_of(conv.operands.input->dtype());
  const int64_t filters = conv.operands.weights->dim(-1).offset() / conv.groups;
  const auto work = [&](int count) {
    return conv.groups / count * ceil_div(count * bytes, shared_layout::WgmmaGemm::K_TILE_BYTES) *
           std::max(round_up(count * filters, kTileStep), kNarrowestTile);
  };
  int best = conv.groups;
  for (int count = conv.groups / 2; count >= 1; --count) {
    const bool is_aligned = count * bytes % 16 == 0 && count * filters % kVector == 0;
    if (conv.groups % count == 0 && is_aligned && work(count) < work(best)) best = count;
  }
  return best;
}

/// Joins neighbouring groups, with zeros between them.
void widen_groups(WindowedNode& conv) {
  const int count = groups_to_join(conv);
  if (count == 1) return;
  Builder& b = conv.b;
  Value& weights = conv.operands.weights;
  const int64_t filters = weights->dim(-1).offset() / conv.groups;
  conv.groups /= count;
  const Shape shape = {product(conv.taps), count, conv.channels(), conv.groups, count, filters};
  const Value is_own = b.apply(ScalarOp::Equal, {b.line(shape, 1), b.line(shape, 4)});
  const Value spread =
      b.apply(ScalarOp::Select, {is_own, b.reshape(weights, collapsed(shape, {1})), -0.0});
  weights = b.reshape(spread, joined(conv.taps, {count * conv.channels(), weights->dim(-1)}));
}

/// Makes one pixel of each block of pixels. The axes of `x` from `first` on are those that `block`
/// divides, and then the channels.
Value space_to_depth(Builder& b, Value x, int first, const Shape& block) {
  const int channel_axis = first + static_cast<int>(block.size());
  Shape split = sublist(x->shape(), 0, first), result = split;
  Axes outer = sequence(0, first), inner;
  for (int axis = first; axis < channel_axis; ++axis) {
    result.push_back(floor_div(x->dim(axis), block[axis - first]));
    outer.push_back(static_cast<int>(split.size()));
    inner.push_back(outer.back() + 1);
    split = joined(split, {result.back(), block[axis - first]});
  }
  const Shape rest = sublist(x->shape(), channel_axis, x->rank());
  split = joined(split, rest);
  result = joined(result, rest);
  result[channel_axis] *= product(block);
  inner = joined(inner, sequence(inner.back() + 1, static_cast<int>(split.size())));
  return b.reshape(b.transpose(b.reshape(x, split), joined(outer, inner)), result);
}

/// Whether the windows of an axis leave no gaps, and yet start farther apart than TMA can step.
bool has_long_stride(const WindowGeometry& windows, int axis) {
  const int stride = windows.sliding.strides[axis];
  return stride > kLargestTmaStride && windows.taps[axis].offset() >= stride;
}

/// The channels in 16 bytes.
int channel_unit(Value node) { return 16 / size_of(node->inputs[0]->dtype()); }

/// Whether a convolution needs pack_image(). If it has groups, they then become one.
bool needs_packing(Value node) {
  const WindowGeometry windows(node, 0);
  const auto is_long = [&](int axis) { return has_long_stride(windows, axis); };
  return node->inputs[0]->dim(-1).offset() % channel_unit(node) != 0 ||
         (node->conv()->groups == 1 && std::ranges::any_of(sequence(0, windows.axes()), is_long));
}

/// Copies the image with its padding, and with channels that are a multiple of `unit`. Where they
/// are fewer, or the stride is long, it is a space-to-depth too: each block of a stride's pixels
/// becomes one pixel, and the windows slide by one.
void pack_image(WindowedNode& conv, int unit) {
  Builder& b = conv.b;
  Value& image = conv.operands.input;
  Value& weights = conv.operands.weights;
  const int axes = conv.axes();
  Shape block(axes, 1);
  for (int axis = 0; axis < axes; ++axis) {
    if ((conv.channels() < unit || has_long_stride(conv, axis)) &&
        conv.sliding.dilations[axis] == 1)
      block[axis] = std::exchange(conv.sliding.strides[axis], 1);
    if (remainder(conv.taps[axis], block[axis]) != 0) conv.allow_zero_padding();
    conv.taps[axis] = ceil_div(conv.taps[axis], block[axis]);
    weights = b.pad(weights, axis, conv.taps[axis] * block[axis], -0.0);
    conv.pad(axis, conv.reach(axis) * block[axis]);
  }
  // No vector spans two lines of a block, which keeps the copy's arithmetic short.
  const int vector = std::min(unit, 8);
  const int64_t channels =
      round_up(conv.channels(), std::lcm(vector / std::gcd(vector, block.back().offset()),
                                         unit / std::gcd(unit, product(block).offset())));
  image = space_to_depth(b, b.pad(image, axes + 1, channels, 0), 1, block);
  weights = space_to_depth(b, b.pad(weights, axes, channels, 0), 0, block);
  conv.pixels = sublist(image->shape(), 1, axes + 1);
}

struct ImplicitGemm : KernelFamily {
  virtual Refusal why_no_kernel(Value node, const Gpu& gpu) const = 0;
  virtual bool can_gather(const WindowGeometry& windows) const = 0;

  /// The sums that a zero point is multiplied by are a quantised convolution, perhaps depthwise.
  bool serves(Value node) const override {
    return node->conv() && (is_gemm(node) || node->is_quantised());
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (gpu.forced == Forced::Library) return "the library was asked for";
    if (Refusal reason = why_no_kernel(node, gpu)) return reason;
    if (Refusal reason = why_no_window_kernel(node, 3)) return reason;
    // Packing may bring the windows within reach. A quantised convolution cannot count on that, as
    // it has no other family.
    if (!can_gather(WindowGeometry(node, 0)) && (node->is_quantised() || !needs_packing(node)))
      return std::string(kBeyondTma);
    return std::nullopt;
  }

  Value lay_out(Builder& b, Value node) const override {
    WindowedNode conv(b, node, 0);
    // Even groups that are not joined may end within a K tile, which then reads on into the next.
    if (conv.groups > 1) conv.allow_zero_padding();
    widen_groups(conv);
    if (needs_packing(node)) {
      pack_image(conv, channel_unit(node));
    } else if (conv.operands.padding) {
      conv.pad_where_needed();
    }
    if (conv.is_matmul() && !conv.pads_weights) {
      Value& weights = conv.operands.weights;
      const Value filters = b.move_axis(weights, conv.axes() + 1, 0);
      weights = b.transpose(b.squeeze(filters, sequence(1, conv.axes() + 1)));
      return conv.add(matmul_for(node), node->dtype());
    }
    return can_gather(conv) ? conv.add_conv(node->dtype()) : nullptr;
  }

  bool is_laid_out(Value node) const override {
    return is_implicit_gemm(node) && can_gather(WindowGeometry(node, 0));
  }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    return KernelFamily::can_read(node, operand, view) ||
           (operand == 0 && tma_can_read_image(node, view));
  }

  bool takes_residual(Value) const override { return true; }

  bool takes_epilogue(const Anchor&, const FusedEpilogue& epilogue, bool,
                      const Gpu&) const override {
    return epilogue.map && epilogue.map->reads_only_its_own();
  }
};

struct MmaImplicitGemm final : ImplicitGemm {
  bool is_superseded(Value, const Gpu& gpu) const override { return gpu.uses_wgmma_gemm(); }
  bool can_gather(const WindowGeometry&) const override { return true; }

  Refusal why_no_kernel(Value node, const Gpu& gpu) const override {
    return why_no_mma_kernel(node, gpu);
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    return mma_convolution_variants(b, op);
  }
};

struct WgmmaImplicitGemm final : ImplicitGemm {
  bool is_superseded(Value, const Gpu& gpu) const override { return !gpu.uses_wgmma_gemm(); }
  bool can_gather(const WindowGeometry& windows) const override { return windows.suits_tma(); }

  Refusal why_no_kernel(Value node, const Gpu& gpu) const override {
    return why_no_tensor_cores(node, gpu);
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

const KernelFamily& implicit_gemm_family() { return instance_of<WgmmaImplicitGemm>(); }
const KernelFamily& mma_implicit_gemm_family() { return instance_of<MmaImplicitGemm>(); }

}  // namespace kiln::cuda
