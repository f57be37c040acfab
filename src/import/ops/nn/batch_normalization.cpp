// BatchNormalization, InstanceNormalization, GroupNormalization and the other norms of images.

#include "import/ops/nn/sliding_window.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

Formula per_channel(NodeContext& n, int index, Formula x, const Dim& count) {
  return n(n.conform(n[index], {count}, "there must be a value for each channel"))
      .as(x->dtype())
      .placed(1, x->rank());
}

Outputs batch_norm(NodeContext& n) {
  const Formula x = (n[0]->rank() == 1 ? n[0].unsqueeze({1}) : n.image(0)).wide();
  // Before opset 14, a node is in training if it asks for the statistics.
  const bool wants_statistics =
      std::ranges::any_of(sequence(1, 5), [&](int i) { return n.wants_output(i); });
  const bool is_test = n.flag("is_test");
  const bool trains = n.flag("training_mode", n.opset() < 14 && wants_statistics && !is_test);
  const double epsilon = n.real("epsilon", 1e-5F);
  const double momentum = n.real("momentum", 0.9F);
  const bool is_spatial = n.flag("spatial", true);
  const auto parameter = [&](int index) {
    if (is_spatial || n[index]->rank() == 1) return per_channel(n, index, x, x->dim(1));
    return n(n.conform(n[index], sublist(x->shape(), 1, x->rank()),
                       "there must be a value for each feature"))
        .as(x->dtype());
  };
  const auto normalise = [&](Formula mean, Formula variance) {
    return ((x - mean) * (parameter(1) * (variance + epsilon).map(Rsqrt)) + parameter(2))
        .as(n[0]->dtype())
        .reshape(n[0]->shape());
  };
  if (!trains) return normalise(parameter(3), parameter(4));

  const Axes others =
      is_spatial || n[3]->rank() == 1 ? joined({0}, sequence(2, x->rank())) : Axes{0};
  const Formula mean = x.reduce(Reducer::Mean, others),
                variance = ((x - mean) * (x - mean)).reduce(Reducer::Mean, others);
  const auto like_input = [&](int index, Formula statistic) {
    return statistic.as(n[index]->dtype()).reshape(n[index]->shape());
  };
  const auto running = [&](int index, Formula current) {
    return like_input(index, parameter(index) * momentum + current * (1 - momentum));
  };
  // The "saved variance" of old opsets is the inverse deviation, in ONNX Runtime as in cuDNN.
  return Values{normalise(mean, variance), running(3, mean), running(4, variance),
                like_input(3, mean), like_input(4, (variance + epsilon).map(Rsqrt))};
}

Formula normalise_groups(NodeContext& n, Formula x, const Dim& groups) {
  const Dim size = n.divide_evenly(x->dim(1), groups, "the groups must divide the channels") *
                   product(sizes_of_image(x));
  return n(n.norm(x.reshape({x->dim(0), groups, size}), {{2}, n.real("epsilon", 1e-5F)}));
}

Formula scale_channels(NodeContext& n, Formula x) {
  return x * per_channel(n, 1, x, x->dim(1)) + per_channel(n, 2, x, x->dim(1));
}

Value instance_norm(NodeContext& n) {
  const Formula x = n.image().wide();
  return scale_channels(n, n(n.norm(x, {sequence(2, x->rank()), n.real("epsilon", 1e-5F)})))
      .as(n[0]->dtype());
}

/// Opset 18 had a scale and a bias for each group.
Value group_norm(NodeContext& n) {
  n.ignore("stash_type");
  const Formula x = n.image(0).wide(), grouped = normalise_groups(n, x, n.positive("num_groups"));
  const bool is_by_group = n.opset() < 21 && n[1]->shape() == Shape{grouped->dim(1)};
  return (is_by_group ? scale_channels(n, grouped).reshape(x->shape())
                      : scale_channels(n, grouped.reshape(x->shape())))
      .as(n[0]->dtype());
}

int channel_axis_of(NodeContext& n) {
  return n.flag("channels_last", true) ? n.image()->rank() - 1 : 1;
}

Value microsoft_group_norm(NodeContext& n, const Formula& image) {
  const int channel_axis = channel_axis_of(n);
  const Formula x = image.wide().move_axis(channel_axis, 1);
  const Formula y =
      scale_channels(n, normalise_groups(n, x, n.positive("groups")).reshape(x->shape()));
  const auto activation = n.get<int64_t>("activation");
  if (activation != 0 && activation != 1)
    reject("'activation' must be 0 or 1, found {}", activation);
  return (activation == 1 ? y * y.map(Sigmoid) : y).as(n[0]->dtype()).move_axis(1, channel_axis);
}

Outputs skip_group_norm(NodeContext& n) {
  const Formula x = n.image(), skip = n[3];
  const int axis = channel_axis_of(n), rank = x->rank();
  const auto over_pixels = [&](const Formula& by_channel) {
    return by_channel.placed(2 - by_channel->rank(), rank).move_axis(1, axis);
  };
  Formula sum = x + (skip->rank() == 2 ? over_pixels(skip) : skip).broadcast(x->shape());
  if (n.has_input(4)) sum = sum + over_pixels(n(n.input(4, 1))).broadcast(x->shape());
  return Values{microsoft_group_norm(n, sum), sum};
}

Value mean_variance_norm(NodeContext& n) {
  const Formula x = n[0].wide();
  Axes axes = to_axes(n.find<Extents>("axes").value_or(Extents{0, 2, 3}), x->rank());
  if (axes.empty()) axes = sequence(0, x->rank());
  const Formula centred = x - x.reduce(Reducer::Mean, axes);
  return (centred /
          ((centred * centred).reduce(Reducer::Mean, axes).map(Sqrt) + n.real("epsilon", 1e-9F)))
      .as(n[0]->dtype());
}

/// The experimental form, before opset 9. It has no epsilon.
Value old_mean_variance_norm(NodeContext& n) {
  const Formula x = n.image().wide();
  const Axes axes = joined({0}, sequence(n.flag("across_channels") ? 1 : 2, x->rank()));
  const Formula centred = x - x.reduce(Reducer::Mean, axes);
  const Formula deviation = (centred * centred).reduce(Reducer::Mean, axes).map(Sqrt);
  return (n.flag("normalize_variance", true) ? centred / deviation : centred).as(n[0]->dtype());
}

Value unit_norm(NodeContext& n) {
  const Formula x = n[0].wide();
  const Axes axes = {to_axis(n.integer("axis", -1), x->rank())};
  const int64_t p = n.integer("p", 2);
  if (p != 1 && p != 2) reject("'p' must be 1 or 2, found {}", p);
  const Formula length =
      p == 1 ? x.map(Abs).reduce(Reducer::Sum, axes) : (x * x).reduce(Reducer::Sum, axes).map(Sqrt);
  return length.equals(0).choose(0, x / length).as(n[0]->dtype());
}

Value scale_image(NodeContext& n) {
  const Formula x = n.image(0) * n.real("scale", 1);
  const auto bias = n.find<std::vector<float>>("bias");
  if (!bias) return x;
  n.require(Check::Equal, std::ssize(*bias), x->dim(1), "there must be a bias for each channel");
  return x + n(n.constant(Tensor::of<double>(x->dtype(), {std::ssize(*bias)},
                                             {bias->begin(), bias->end()})))
                 .placed(1, x->rank());
}

const Registration kBatchNormalizationOperators([](Domains& to) {
  to.standard.add("BatchNormalization", 1, batch_norm);
  to.standard.add("InstanceNormalization", 1, instance_norm);
  to.standard.add("GroupNormalization", 18, group_norm);
  to.standard.add("MeanVarianceNormalization", 1, old_mean_variance_norm);
  to.standard.add("MeanVarianceNormalization", 9, mean_variance_norm);
  to.standard.add("LpNormalization", 1, unit_norm);
  to.standard.add("ImageScaler", 1, scale_image);
  to.microsoft.add("GroupNorm", 1,
                   [](NodeContext& n) { return microsoft_group_norm(n, n.image()); });
  to.microsoft.add("SkipGroupNorm", 1, skip_group_norm);
});

}  // namespace
}  // namespace kiln
