#include "targets/cuda/codegen/ops/group_norm.h"

#include "passes/match.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/codegen/ops/problem_launcher.h"

namespace kiln::cuda {
namespace {

/// A norm's operand as [images, pixels, groups, channels / groups].
struct NormedImage {
  explicit NormedImage(Value norm)
      : has_groups(norm->rank() == 4 && norm->as<op::Norm>()->axes == Axes{1, 3}),
        channel_axis(has_groups ? 2 : norm->rank() - 1),
        pixels(product(sublist(norm->shape(), 1, channel_axis))),
        channels(product(sublist(norm->shape(), channel_axis, norm->rank()))) {}

  bool has_groups;
  int channel_axis;
  Dim pixels, channels;
};

struct GroupNormFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::Statistics>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kThreads = 128, kItems = 8, kMostAcross = 16, kTotalBytes = 16, kBlocksPerSm = 8;
    const Value node = op.anchor->node, image = node->inputs[0];
    const Dim images = image->dim(0), pixels = image->dim(1), groups = image->dim(2);
    const int64_t channels = node->dim(2).offset();
    const int64_t width = std::gcd<int64_t>(channels, 16 / size_of(image->dtype()));
    const int64_t slices = ceil_div(channels / width, kMostAcross);
    const int64_t across = ceil_div(channels / width, slices);
    const Dim blocks_per_part = (b.gpu().options.batch_invariant ? 1 : images) * slices;
    const Dim enough = ceil_div(kBlocksPerSm * b.gpu().sms, maximum(blocks_per_part, 1));
    const Dim parts = minimum(ceil_div(pixels, kThreads / across * kItems), enough);
    ProblemLauncher launcher(b, "ops/group_norm", kThreads, image->dtype());
    launcher.config.set_real("EPSILON", node->as<op::Statistics>()->epsilon)
        .set_int("CHANNELS", channels)
        .set_int("GROUPS", groups)
        .set_int("V", width)
        .set_int("ACROSS", across)
        .set_int("ITEMS", kItems);
    launcher.add_tensors(*op.anchor);
    launcher.add_temporary(images * parts * channels * kTotalBytes);
    launcher.add_numbers({images, pixels, parts});
    return {launcher.variant(
        {{"reduce_pixels", images * parts * slices}, {"reduce_groups", images * groups}})};
  }
};

}  // namespace

bool is_group_norm(Value node) {
  constexpr int kMostChannels = 1 << 20, kFewPixels = 8;
  const auto* norm = node->as<op::Norm>();
  if (!norm || !norm->centered || node->rank() < 3 || widened(node->dtype()) != DType::F32)
    return false;
  const NormedImage image(node);
  return (image.has_groups || norm->axes == sequence(1, node->rank() - 1)) &&
         is_fixed(image.channels, kMostChannels) && !is_less(image.pixels, kFewPixels);
}

Value split_group_norm(Builder& b, Value node) {
  const NormedImage image(node);
  const Dim images = node->dim(0), groups = node->dim(image.channel_axis);
  const Dim &pixels = image.pixels, &channels = image.channels;
  Value x = without<op::Reshape>(node->inputs[0]);
  if (x->applies(ScalarOp::Cast) && is_narrow_float(x->inputs[0]->dtype())) x = x->inputs[0];
  const Value statistics =
      b.add(op::Statistics{node->as<op::Norm>()->epsilon},
            {b.reshape(x, {images, pixels, groups, floor_div(channels, groups)})},
            {DType::F32, {2, images, channels}});
  const auto statistic = [&](int i) {
    return b.reshape(b.slice(statistics, 0, i, 1), {images, 1, channels});
  };
  const Value wide = b.cast(b.reshape(x, {images, pixels, channels}), DType::F32);
  const Value result =
      b.apply(ScalarOp::Mul, {b.apply(ScalarOp::Sub, {wide, statistic(0)}), statistic(1)});
  return b.reshape(b.cast(result, node->dtype()), node->shape());
}

const KernelFamily& group_norm_family() { return instance_of<GroupNormFamily>(); }

}  // namespace kiln::cuda
